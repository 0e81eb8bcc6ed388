from aes import case, examples, sentence
from aes.judge import Verdict


@sentence("the answer should start with")
def starts(response, args):
    return Verdict(response.startswith(args[0]), reason=response[:40])


@case("Quotes the price", tags=["smoke"])
@examples([{"thing": "a lamp"}])
def quotes(s, thing):
    s.given("query", f"What does {thing} cost?")
    s.when("the agent answers")
    s.then("the answer should start with", "It costs")
