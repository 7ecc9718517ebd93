"""The syntaxes of tool calls. Each can write a call, parse one, and give its grammar."""
