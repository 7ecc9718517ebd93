"""The Serve application, the command line and the tools for operators."""
