"""A Numba number that is sixteen doubles side by side: one lane for each matrix of a batch.

A kernel written for one matrix then works on sixteen at once in SIMD registers. Scratch arrays
have shape (rows, columns, WIDTH), and ``get`` and ``put`` move all lanes of one entry.
"""

# Numba passes its own type objects and IR builders, and ships no annotations for them.
# mypy: allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls, allow-subclassing-any

import operator

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

WIDTH = 16
_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)
_BITS = ir.VectorType(ir.IntType(64), WIDTH)


class _Lanes(types.Type):
    pass


lanes = _Lanes("lanes")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager, numba_type):
        super().__init__(manager, numba_type, _VECTOR)


def _lanewise(build):
    """A code generator that hands ``build`` its arguments as vectors, repeating any scalar."""

    def generate(context, builder, signature, arguments):
        vectors = []
        for value, kind in zip(arguments, signature.args, strict=True):
            if kind is not lanes:
                scalar = context.cast(builder, value, kind, types.float64)
                first = builder.insert_element(_VECTOR(ir.Undefined), scalar, ir.IntType(32)(0))
                value = builder.shuffle_vector(
                    first, first, ir.VectorType(ir.IntType(32), WIDTH)(None)
                )
            vectors.append(value)
        return build(builder, *vectors)

    return generate


def _llvm(name):
    def build(builder, *vectors):
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * len(vectors))
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{WIDTH}f64")
        return builder.call(function, vectors)

    return _lanewise(build)


def _entry(context, builder, signature, arguments):
    kind = signature.args[0]
    array = context.make_array(kind)(context, builder, arguments[0])
    start = [*arguments[1:3], context.get_constant(types.intp, 0)]
    shape = [
        *cgutils.unpack_tuple(builder, array.shape)[:2],
        context.get_constant(types.intp, WIDTH),
    ]
    pointer = cgutils.get_item_pointer2(context, builder, array.data, shape, None, "C", start)
    return builder.bitcast(pointer, _VECTOR.as_pointer())


@intrinsic
def get(_, array, row, column):
    def generate(context, builder, signature, arguments):
        return builder.load(_entry(context, builder, signature, arguments), align=8)

    return lanes(array, types.intp, types.intp), generate


@intrinsic
def put(_, array, row, column, value):
    def generate(context, builder, signature, arguments):
        builder.store(arguments[3], _entry(context, builder, signature, arguments), align=8)

    return types.none(array, types.intp, types.intp, lanes), generate


@intrinsic
def every(_, scalar):
    return lanes(scalar), _lanewise(lambda builder, vector: vector)


@intrinsic
def sqrt(_, value):
    return lanes(value), _llvm("sqrt")


@intrinsic
def copysign(_, size, sign):
    return lanes(size, sign), _llvm("copysign")


@intrinsic
def magnitude(_, value):
    return lanes(value), _llvm("fabs")


@intrinsic
def if_above(_, value, threshold, then, otherwise):
    def build(builder, value, threshold, then, otherwise):
        return builder.select(builder.fcmp_ordered(">", value, threshold), then, otherwise)

    return lanes(value, threshold, then, otherwise), _lanewise(build)


@intrinsic
def exponent(_, value):
    """⌊log₂⌋ of positive, normal numbers."""

    def build(builder, value):
        biased = builder.lshr(builder.bitcast(value, _BITS), _BITS(52))
        narrow = builder.trunc(
            builder.sub(biased, _BITS(1023)), ir.VectorType(ir.IntType(32), WIDTH)
        )
        return builder.sitofp(narrow, _VECTOR)

    return lanes(value), _lanewise(build)


@intrinsic
def mantissa(_, value):
    """The factor in [1, 2) that is left when the exponent is taken out."""

    def build(builder, value):
        fraction = builder.and_(builder.bitcast(value, _BITS), _BITS(2**52 - 1))
        return builder.bitcast(builder.or_(fraction, _BITS(1023 << 52)), _VECTOR)

    return lanes(value), _lanewise(build)


def _mask(builder, value, threshold):
    return builder.bitcast(builder.fcmp_ordered(">", value, threshold), ir.IntType(WIDTH))


@intrinsic
def any_above(_, value, threshold):
    def build(builder, *sides):
        return builder.icmp_unsigned("!=", _mask(builder, *sides), ir.IntType(WIDTH)(0))

    return types.boolean(value, threshold), _lanewise(build)


@intrinsic
def all_above(_, value, threshold):
    def build(builder, *sides):
        return builder.icmp_unsigned("==", _mask(builder, *sides), ir.IntType(WIDTH)(-1))

    return types.boolean(value, threshold), _lanewise(build)


def _define(instruction, *operators):
    @intrinsic
    def apply(_, left, right):
        def build(builder, *sides):
            return getattr(builder, instruction)(*sides, flags=["contract"])

        return lanes(left, right), _lanewise(build)

    def choose(left, right):
        return (lambda left, right: apply(left, right)) if lanes in (left, right) else None

    for python_operator in operators:
        overload(python_operator)(choose)


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub, operator.isub)
_define("fmul", operator.mul, operator.imul)
_define("fdiv", operator.truediv, operator.itruediv)
