"""`sglang.launch_server` with the API key kept off the command line, and its own status for bad flags."""

import os
import sys

from sglang_ddtree.client import API_KEY_VARIABLE


def main() -> None:
    from sglang.launch_server import run_server
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    key = os.environ.get(API_KEY_VARIABLE)
    try:
        arguments = prepare_server_args(sys.argv[1:] + ([f"--api-key={key}"] if key else []))
        arguments.resolve_once()
    except SystemExit:  # the parser has said why
        sys.exit(os.EX_CONFIG)
    except (ValueError, AssertionError) as error:  # others, such as a hub that is down, may pass
        print(error, file=sys.stderr)
        sys.exit(os.EX_CONFIG)
    run_server(arguments)


if __name__ == "__main__":
    main()
