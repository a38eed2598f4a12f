"""Serving under systemd: the files that describe a service, and the programs that it runs."""

ARM_VARIABLE, FLAGS_VARIABLE = "SERVE_WITH", "FLAGS"
FORMAT_VARIABLE, FORMAT = "SERVICE_FORMAT", "1"
ARMS = ("ddtree", "mtp", "plain")
