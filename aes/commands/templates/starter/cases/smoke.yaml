# yaml-language-server: $schema=../aes.schema.json
cases:
  - id: shipped-order
    input: Where is order 1001?
    expect:
      contains: shipped
      tools: {required: [look_up_order]}

  - id: asks-for-the-number
    turns:
      - user: Where is my order?
        expect:
          contains: order number
      - It is 1002.
    expect:
      contains: delayed
      not_contains: shipped
