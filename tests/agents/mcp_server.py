"""An MCP server on standard input and output, with one tool."""

import json
import sys

ANSWER = "The rate in Norway is 25 percent."
_TOOL = {
    "name": "rate",
    "description": "Looks up a country's tax rate.",
    "annotations": {"readOnlyHint": True},  # so that Codex asks for no approval
    "inputSchema": {"type": "object", "properties": {"country": {"type": "string"}}, "required": ["country"]},
}


def respond(method, params):
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "tax", "version": "1"}}
        return {"result": about | {"protocolVersion": params["protocolVersion"]}}
    if method == "tools/list":
        return {"result": {"tools": [_TOOL]}}
    if method == "tools/call":
        text = ANSWER if params["arguments"] == {"country": "Norway"} else "There is no such country."
        return {"result": {"content": [{"type": "text", "text": text}]}}
    return {"error": {"code": -32601, "message": "no such method"}}


if __name__ == "__main__":
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            response = respond(message["method"], message.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"]} | response), flush=True)
