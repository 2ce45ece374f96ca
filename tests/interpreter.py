"""Spares Triton's interpreter work that has no bearing on what a kernel computes."""

import dataclasses
import functools


@functools.cache
def hasten():
    import triton.language as tl
    from triton.runtime import interpreter

    patch_language, run_grid, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    @functools.cache
    def languages_of(function):
        return tuple(any(value is language for value in function.__globals__.values()) for language in (tl, tl.core))

    def patch_once(function):
        """Triton patches its whole language anew at each call of a helper, though that lasts until the launch ends."""
        if (languages := languages_of(function)) in patched:
            return None
        patched.add(languages)
        return patch_language(function)

    def run_afresh(self, *args, **kwargs):
        patched.clear()
        return run_grid(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, run_afresh
    # It repeats each integer operation in 64 bits, for an assertion that only Triton's debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
