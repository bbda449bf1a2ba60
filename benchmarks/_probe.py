"""`_probe.py FUNCTION ARGUMENT...` is `mmsub ARGUMENT...`, and prints the seconds in FUNCTION.

With `-c CODE` for the arguments, it runs that code.
"""

import importlib
import sys
import time

import mmsub.cli


def time_calls_of(name: str) -> None:
    module, _, path = name.partition(":")
    owner, _, attribute = path.rpartition(".")
    holder = importlib.import_module(module)
    holder = getattr(holder, owner) if owner else holder
    function = getattr(holder, attribute)

    def timed(*arguments: object, **options: object) -> object:
        start = time.perf_counter()
        result = function(*arguments, **options)
        print(f"\nseconds in the function: {time.perf_counter() - start}", file=sys.stderr)
        return result

    setattr(holder, attribute, timed)


if __name__ == "__main__":
    name, build_app = sys.argv.pop(1), mmsub.cli.build_app
    if sys.argv[1] == "-c":
        time_calls_of(name)
        exec(sys.argv[2])
    else:
        # The function's module loads after the command's own start-up, as it does for a user.
        mmsub.cli.build_app = lambda: (build_app(), time_calls_of(name))[0]
        mmsub.cli.main()
