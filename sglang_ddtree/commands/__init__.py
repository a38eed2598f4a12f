"""The subcommands of `sglang-ddtree`. Each imports its heavy libraries only when it runs."""
