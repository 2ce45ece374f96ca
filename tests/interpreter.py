"""Spares Triton's interpreter work that has no bearing on what a kernel computes."""

import dataclasses
import functools
import operator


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
    _remember_types()
    _remember_tables()


def _remember_types():
    """Most of an operation's time goes into describing the same few shapes again."""
    import triton.language as tl
    from triton.language.semantic import TritonSemantic
    from triton.runtime import interpreter

    describe_block, describe_tensor, blocks = tl.block_type.__init__, tl.tensor.__init__, {}
    find_dtype, broadcast, dtypes, tensors = interpreter._get_np_dtype, TritonSemantic.broadcast_impl_value, {}, {}

    def block(self, element_ty, shape):
        key = element_ty.name, *map(operator.index, shape)
        if key not in blocks:
            describe_block(self, element_ty, shape)
            blocks[key] = vars(self) | {"lengths": key[1:]}
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            describe_tensor(self, handle, type)
            tensors[type.name] = {"shape": self.shape, "numel": self.numel}
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    def numpy_dtype(type):
        if type.name not in dtypes:
            dtypes[type.name] = find_dtype(type)
        return dtypes[type.name]

    def broadcast_if_unlike(self, a, b):
        alike = getattr(a.type, "lengths", ()) == getattr(b.type, "lengths", ())
        return (a, b) if alike else broadcast(self, a, b)

    tl.block_type.__init__, tl.tensor.__init__ = block, tensor
    interpreter._get_np_dtype, TritonSemantic.broadcast_impl_value = numpy_dtype, broadcast_if_unlike


def _remember_tables():
    """Triton copies a whole table of constants for each look into it."""
    from triton.language.core import _unwrap_if_constexpr
    from triton.runtime.jit import ConstexprFunction

    tables = {}

    def unwrapped(argument):
        table = getattr(argument, "value", argument)
        if type(table) is not tuple:
            return _unwrap_if_constexpr(argument)
        if id(table) not in tables:
            tables[id(table)] = table, _unwrap_if_constexpr(argument)  # While the table lives, no other gets its id.
        return tables[id(table)][1]

    ConstexprFunction.__call__ = lambda self, *args, _semantic=None: self.fn(*map(unwrapped, args))
