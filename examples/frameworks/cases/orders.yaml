cases:
  - id: shipped
    input: Where is order 12?
    expect:
      contains: shipped
      tools: {required: [{name: order_status, arguments: {order: 12}}]}
  - id: two-orders
    turns:
      - Where is order 14?
      - And order 15?
    expect:
      contains: delayed
      tools: {required: [{name: order_status, arguments: {order: 15}}]}
