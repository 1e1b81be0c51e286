"""One module for each command, or for a few related commands.

A command's docstring is its help: a first line that fits the list of commands, a description, and examples. A line
with only a backspace character keeps the line breaks of the paragraph below it.
"""
