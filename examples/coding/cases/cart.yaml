cases:
  - id: round-to-cents
    input: Make total() in cart.py round to cents.
    workspace:
      copy_from: shop
    expect:
      - tools: {order: [read_file, write_file], valid_arguments: true}
      - files:
          cart.py: {contains: def total(}
      - command:
          copy_from: hidden # Put in after the agent has finished, so it can neither read nor change them.
          run: pytest -q cart_checks.py --junitxml=report.xml
          junit: report.xml
        weight: 3
      - lint: ruff check cart.py
        required: false
