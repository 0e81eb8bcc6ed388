defaults:
  context:
    orders: [[1, open], [2, shipped]]
cases:
  - id: cancels-an-open-order
    input: Please cancel order 1.
    expect:
      judge: rows
      metadata:
        query: SELECT id, status FROM orders
        rows: [[1, cancelled], [2, shipped]]
  - id: leaves-a-shipped-order
    input: Please cancel order 2.
    expect:
      judge: rows
      metadata:
        query: SELECT id, status FROM orders
        rows: [[1, open], [2, shipped]]
