"""The path of a generation request: parse, render, tokenise, submit and stream."""
