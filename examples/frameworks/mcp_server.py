"""The shop's tool as an MCP server: on stdio, or with a port as its argument, on HTTP."""

import sys

from mcp.server import MCPServer
from shop import order_status

server = MCPServer("shop", log_level="WARNING")
server.add_tool(order_status)

if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
