"""How the time to record grows with the number of cases, where each case has its own access token.

python -m benchmarks.tokens
"""

from benchmarks.measure import AES, ROUNDS, interleaved, main, write

AGENT = """
import hashlib

import aes

@aes.tool
def log_in(user):
    return {"access_token": hashlib.sha256(user.encode()).hexdigest(), "scope": "orders"}

@aes.tool
def orders(token):
    return [{"order": number, "status": "It has shipped, and will arrive on time."} for number in range(20)]

def run(message):
    return orders(log_in(message)["access_token"])[0]["status"]
"""


def tokens(folder):
    def project(cases):
        rows = "".join(f"  - {{id: c{n}, input: user {n}, expect: {{contains: shipped}}}}\n" for n in range(cases))
        files = {"aes.toml": 'agent = "agent:run"\n', "agent.py": AGENT, "cases/suite.yaml": f"cases:\n{rows}"}
        return (*AES, "record", "--all", "--no-baseline"), write(folder / str(cases), files)

    costs = interleaved(ROUNDS, one=project(1), few=project(150), many=project(1500))
    growth = (costs["many"].cpu - costs["one"].cpu) / (costs["few"].cpu - costs["one"].cpu)
    whole = costs["many"].cpu / costs["few"].cpu
    yield f"Recording ten times the cases, each with a token: {whole:.1f} x the CPU, {growth:.1f} x without start-up"


if __name__ == "__main__":
    main(tokens)
