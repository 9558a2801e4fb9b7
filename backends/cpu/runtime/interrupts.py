"""`fjax_poll()`, through which a long loop lets Python handle signals. Nonzero means that an exception is set."""

from fjax.backends.cpu.builder import I32, I64, Module
from fjax.backends.cpu.runtime import system
from fjax.backends.cpu.runtime.system import WORD, Field, define
from fjax.backends.cpu.target import Target

# Prompt to someone pressing Ctrl-C, yet long beside the 5 ms that it takes to get the GIL from a busy thread.
POLL_NANOSECONDS = 50_000_000


def emit(module: Module, target: Target) -> None:
    system.define_zeros(module, "fjax_main_thread", WORD, exported=True)  # Filled in from Python.
    system.define_zeros(module, "next_poll", WORD)
    word = Field(0)
    with define(module, "fjax_poll", [], I32) as function:
        # Only the main thread runs handlers. A worker must not even ask for the GIL: its caller may be holding it.
        with function.when(function.call("pthread_self", I64).ne(word.get(function.symbol("fjax_main_thread")))):
            function.ret(0)
        next_poll = function.symbol("next_poll")
        with function.when(system.nanoseconds(function, system.COARSE_CLOCK) < word.get(next_poll)):
            function.ret(0)
        mode = system.enter_float_mode(function, target, flush=False)
        state = function.call("PyGILState_Ensure", I32)
        status = function.call("PyErr_CheckSignals", I32)
        function.call_void("PyGILState_Release", state)
        system.set_float_mode(function, target, mode)
        word.set(next_poll, system.nanoseconds(function, system.COARSE_CLOCK) + POLL_NANOSECONDS)
        function.ret(status)
