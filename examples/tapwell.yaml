# The examples are a project: `tapwell -C examples check NAME`.
