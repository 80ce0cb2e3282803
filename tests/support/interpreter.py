"""Makes Triton's interpreter nearly twice as fast.

On every call of one Triton function by another, it searches the whole language for names to
replace with interpreted ones. Once per module in each launch replaces the same names.
"""

from triton.runtime.interpreter import InterpretedFunction


def search_language_less_often():
    run, call = InterpretedFunction.run, InterpretedFunction.__call__
    searched = set()

    def launch(function, *args, **kwargs):
        searched.clear()
        return run(function, *args, **kwargs)

    def call_inside_launch(function, *args, **kwargs):
        if function.fn.__module__ in searched:
            return function.rewrite()(*args, **kwargs)
        searched.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    InterpretedFunction.run, InterpretedFunction.__call__ = launch, call_inside_launch
