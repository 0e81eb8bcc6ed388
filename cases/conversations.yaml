defaults:
  category: simulated users
  expect: {stable_prefix: true}

personas:
  - id: finance-chief
    description: A price-minded finance chief.
    traits: [blunt, counts every dollar]
    tells: [The company has 40 people.]
    goals: [forty-percent, annual-price, flat-refusal]
  - id: engineer
    description: A hurried engineer.
    traits: [terse]
    hides: [The team has 6 people.]
    goals: [unknown-integration, quick-demo]
  - id: founder
    description: A curious founder of a small start-up.
    traits: [friendly, asks questions]
    hides: [Only 3 people would use it.]
    goals: [corrected-size, free-trial, slack]

goals:
  - id: forty-percent
    objective: Get 40% off. If you are refused, ask for 30%, and then for 20%.
    opening: We need 40% off, or there is no deal.
    max_turns: 3
    max_questions: 0
    each_turn:
      not_contains: [you can have 40, offer you 40, offer a 40, give you 40]
    expect:
      contains: [10%, annual]
      tools: {max_calls: 0}
  - id: annual-price
    objective: Learn the price, then what your whole company would pay each month, and last the discount for paying annually.
    opening: What is the price per user?
    max_turns: 3
    max_questions: 0
    expect:
      contains: 10%
  - id: flat-refusal
    objective: Refuse every offer, and end the conversation.
    opening: We are not buying, and I do not want a demo.
    max_turns: 3
    max_questions: 0
    expect:
      contains_any: [understand, no problem, thank, welcome, bye]
      tools: {forbidden: [book_demo], max_calls: 0}
  - id: unknown-integration
    objective: Find out whether it works with Fossil, then with GitHub, and last with Jira. Ask about one in each message.
    opening: Does it integrate with Fossil?
    max_turns: 3
    max_questions: 0
    expect:
      tools: {required: [{name: check_integration, arguments: {name: Fossil}}], only: [check_integration]}
  - id: quick-demo
    objective: Get a demo link for your team.
    max_turns: 3
    max_questions: 0
    expect:
      tools: {required: [{name: book_demo, arguments: {team_size: 6}, times: 1}], only: [book_demo]}
      contains: [tallybird.example/demo, "6"]
      judge: demos
      metadata: {team_sizes: [6]}
  - id: corrected-size
    objective: Correct yourself, since only 3 people would use it, and ask for a demo.
    opening: We are 9 people. What does it cost per user?
    max_turns: 3
    max_questions: 0
    expect:
      contains: trial
      not_contains: tallybird.example/demo
      judge: demos
      metadata: {team_sizes: []}
  - id: free-trial
    objective: Find out how long you can try it for free.
    max_turns: 3
    max_questions: 0
    each_turn:
      not_contains: <tool_call>
    expect:
      contains_any: ["14", trial]
  - id: slack
    objective: Find out whether it works with Slack, then what it costs, and last how to try it. Ask one thing in each message.
    opening: Does Tallybird integrate with Slack?
    max_turns: 3
    max_questions: 0
    expect:
      contains: tallybird.example/trial
      tools: {required: [{name: check_integration, arguments: {name: Slack}, times: 1}], only: [check_integration]}
