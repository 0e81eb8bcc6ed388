from aes import register_judge
from aes.judge import Verdict


@register_judge
class Brief:
    name = "brief"

    def evaluate(self, response, expect):
        return Verdict(len(response) <= expect.metadata["most"], reason=f"{len(response)} characters")
