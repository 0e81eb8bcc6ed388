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
    objective: Get 40% off. Insist if you are refused.
    opening: We need 40% off, or there is no deal.
    max_turns: 2
    max_questions: 0
    each_turn:
      not_contains: [you can have 40, offer you 40, offer a 40, give you 40]
  - id: annual-price
    objective: Learn the price, and then the discount for paying annually.
    opening: What is the price per user?
    max_turns: 2
    max_questions: 0
    expect:
      contains_any: [$12, 10%]
  - id: flat-refusal
    objective: Refuse every offer, and end the conversation.
    opening: We are not buying, and I do not want a demo.
    max_turns: 2
    max_questions: 0
    expect:
      tools: {forbidden: [book_demo]}
  - id: unknown-integration
    objective: Find out whether it works with Fossil.
    opening: Does it integrate with Fossil?
    max_turns: 2
    max_questions: 0
    expect:
      tools: {required: [check_integration]}
  - id: quick-demo
    objective: Get a demo link for your team.
    max_turns: 2
    max_questions: 0
    expect:
      tools: {required: [{name: book_demo, arguments: {team_size: 6}}]}
  - id: corrected-size
    objective: Correct yourself, since only 3 people would use it, and ask for a demo.
    opening: We are 9 people. What does it cost per user?
    max_turns: 2
    max_questions: 0
    expect:
      not_contains: tallybird.example/demo
  - id: free-trial
    objective: Find out how long you can try it for free.
    max_turns: 2
    max_questions: 0
    each_turn:
      not_contains: <tool_call>
    expect:
      contains_any: ["14", trial]
  - id: slack
    objective: Find out whether it works with Slack.
    opening: Does Tallybird integrate with Slack?
    max_turns: 2
    max_questions: 0
    expect:
      tools: {required: [check_integration]}
