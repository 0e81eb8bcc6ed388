cases:
  - id: order-status
    turns:
      - Where is my order?
      - It is number A17.
    expect:
      contains: shipped
