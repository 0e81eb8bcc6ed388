"""The gate, as pure functions: results and a baseline go in, and a `Decision` comes out.

Start at `decision.decide`. It applies the deterministic rules of `baseline`, and then the statistical rules of
`noise`, which also plans the reruns that those rules need. `decision.exit_code` gives every command its exit code.

For reports, `summary` adds up a run's figures and `differences` finds how an agent's behaviour changed. `stats` holds
the estimators and tests.
"""
