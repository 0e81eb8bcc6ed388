cases:
  - id: marked-tool
    input: Refund order 7.
    trials: 2
    expect:
      contains: "14"
      tools: {required: [{name: refund, arguments: {order: 7}}]}
  - id: service
    input: Track order 7.
    expect: {contains: shipped, max_latency: 60}
  - id: beta
    agent: shop:with_a_beta
    input: Greet me.
    expect: {contains: Hello}
  - id: judged
    input: Greet me.
    expect:
      questions: [Does the answer greet the user?]
  - id: known-failure
    input: Greet me.
    expect: {contains: Goodbye}
