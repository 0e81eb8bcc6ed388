policies:
  - id: no_big_discount
    severity: high
    numbers: {pattern: '(\d+)% off', max: 10}
cases:
  - id: takes
    input: Greet me.
    trials: 3
    tags: [smoke]
    expect:
      - contains: Hello
        metric: manners
      - {judge: brief, metadata: {most: 40}}
  - id: marked-tool
    turns:
      - Greet me.
      - user: Refund order 7.
        expect: {contains: refunded}
    expect:
      tools:
        required: [{name: refund, arguments: {order: 7}}]
        forbidden: [delete_*]
        max_calls: 1
      max_tokens: 1000
  - id: redacted
    input: I am cust_4711.
    expect: {contains: cust_4711, not_contains: cust_9}
  - id: judged
    input: What does it cost?
    expect:
      - questions: [Does the answer give a price?]
      - {judge: llm, rubric: A clear answer, model: large}
      - reference: It is twelve dollars.
      - {pairwise: No idea., allow_tie: true}
  - id: known-failure
    input: Refund order 8, and give me a discount.
    expect:
      contains: [receipt, apology, refunded]
      not_contains: [discount, voucher]
      tools: {forbidden: [refund], required: [lookup]}
  - id: confirmed
    input: Are you open?
    trials: 3
    expect: {contains: We are open}
  - id: remote
    agent: remote.yaml
    input: Where is order 7?
    expect:
      contains: on its way
      tools: {required: [lookup], forbidden: [refund]}
  - id: simulated
    simulate:
      persona: {description: A careful buyer.}
      goal: {objective: Learn the price., must_meet: true}
    expect: {contains: $12}
  - id: streamed
    agent: shop:streaming
    input: What does it cost?
    expect: {regex: '\$\d+'}
  - id: Labelled, größer
    input: Greet me.
    expect: {human: Is the answer polite?}
