"""Creating and dropping collections, with all that serves them."""

import json
from contextlib import suppress
from typing import Any

from numpy.typing import ArrayLike

from manifold_milvus.adapters import fit_adapter
from manifold_milvus.engine import Capabilities, Engine, Replicas
from manifold_milvus.errors import (
    CollectionBusyError,
    CollectionError,
    CollectionExistsError,
    DamagedDataError,
    InvalidInputError,
    RefusedError,
    SpecError,
    UnreachableError,
)
from manifold_milvus.manifolds import Manifold
from manifold_milvus.schema import Description, IndexInfo
from manifold_milvus.search.ids import RESERVED_PREFIX, as_id_type
from manifold_milvus.store import helpers, names, spec_storage, swap
from manifold_milvus.store.blueprint import REPLICAS_PROPERTY, TIMES_PROPERTY, Blueprint
from manifold_milvus.store.indexes import Index
from manifold_milvus.store.layout import Fields, Layout, stored_width
from manifold_milvus.store.spec import Spec, checksum

# The indexes that a new collection is to have, until it has them and is loaded.
UNFINISHED_PROPERTY = "manifold_milvus.unfinished"
_LISTINGS = _DROPS = 3
_UNEXPECTED = 1


def require_free(engine: Engine, name: str) -> None:
    if swap.find(engine, names.check_name(name)):
        raise CollectionExistsError(f"{name!r} exists already; drop it or pick another name")


def require_fields(description: Description) -> Fields:
    if fields := Fields.found_in(description):
        return fields
    name = description.name
    if description.properties.get(names.ATTACHED_PROPERTY):
        raise CollectionError(
            f"{name!r} is only attached, and stays its owner's to change or drop; detach removes "
            f"what this library added, and `manifold-milvus import NEW --from-collection {name}` "
            "makes a copy"
        )
    raise SpecError(
        f"{name!r} is not a manifold_milvus collection, so it is only read; change it with "
        f"pymilvus, or copy it with `manifold-milvus import NEW --from-collection {name}`"
    )


def create(
    engine: Engine,
    name: str,
    spec: Spec,
    blueprint: Blueprint,
    replicas: Replicas | None = None,
    owner: str | None = None,
) -> None:
    """Its first request holds all that is needed, so whoever opens it can finish the job."""
    text, capabilities = spec.text(), engine.capabilities
    layout = Layout(spec, text, Fields.for_spec(spec, checksum(text)), blueprint.scalars)
    schema = layout.schema()
    spec.index.require(capabilities)
    blueprint.require(capabilities, len(schema) - len(blueprint.fields))
    indexes = [spec.index.on(layout.fields.vector, spec.metric)]
    indexes += blueprint.scalar_indexes(capabilities)
    own = {
        spec_storage.SPEC_PROPERTY: spec_storage.as_property(text),
        UNFINISHED_PROPERTY: json.dumps([index.model_dump() for index in indexes]),
    }
    if blueprint.times:
        own[TIMES_PROPERTY] = json.dumps(blueprint.times)
    description = Description(
        name,
        schema,
        dynamic=True,
        properties=blueprint.properties | own,
        shards=blueprint.shards,
        partition_count=blueprint.key_partitions,
        consistency=blueprint.consistency,
    )
    try:
        engine.create(description)
        spec_storage.store_if_long(engine, text, owner or name)
        finish(engine, description, replicas)
    except UnreachableError:
        raise
    except BaseException as error:
        found = engine.describe(name)
        if found and Fields.found_in(found) != layout.fields:
            raise CollectionExistsError(f"{name!r} exists already; pick another name") from error
        if found and found.properties.get(UNFINISHED_PROPERTY):  # so it holds no one's rows
            engine.drop(name)
            engine.drop(names.spec_name(layout.fields.checksum))
        raise


def finish(engine: Engine, description: Description, replicas: Replicas | None = None) -> None:
    name = description.name
    for fields in json.loads(description.properties[UNFINISHED_PROPERTY]):
        index = IndexInfo(**fields)
        try:
            engine.create_index(name, index)
        except RefusedError as error:
            if not any(found.field == index.field for found in engine.indexes(name)):
                raise _refusal(error, f"index_type={index.type!r} with {index.params}") from None
    replicas = replicas or wanted_replicas(description)
    try:
        engine.load(name, replicas)
    except RefusedError as error:
        if not replicas or replicas.number == 1:
            raise
        raise _refusal(error, f"replica_number={replicas.number}") from None
    engine.set_properties(description, {UNFINISHED_PROPERTY: ""})


def _refusal(error: RefusedError, option: str) -> Exception:
    if error.code == _UNEXPECTED:  # such as a full disk
        return error
    return InvalidInputError(f"Milvus cannot honour {option}: {error.reason}")


def wanted_replicas(description: Description) -> Replicas | None:
    number = description.properties.get(REPLICAS_PROPERTY, "")
    return Replicas(int(number)) if number.isdecimal() else None


def our_collections(engine: Engine) -> list[str]:
    ours, seen = set(), set[str]()
    # A collection that a swap renames meanwhile turns up under its new name in the next listing.
    for _ in range(_LISTINGS):
        fresh, is_settled = set(engine.list_collections()) - seen, True
        for name in fresh:
            if name.startswith(RESERVED_PREFIX) and not name.startswith(names.RETIRED_PREFIX):
                continue
            try:
                if (found := engine.describe(name)) is None:
                    is_settled = False
                    continue
                if helpers.checksum_of(found):
                    ours.add(swap.own_name(engine, found))
            except DamagedDataError:
                ours.add(name)  # so that its owner can find it, and have verify name the damage
            seen.add(name)
        if is_settled:
            break
    return sorted(ours)


def drop(engine: Engine, name: str) -> tuple[str, ...]:
    """Drop a collection with its helpers, and return their prefixes. It needs no spec."""
    if not names.is_name(name):
        return ()
    found = None
    with suppress(DamagedDataError):
        if found := swap.find(engine, name):
            require_fields(found)
            if (own := swap.own_name(engine, found, name)) != name:
                raise InvalidInputError(f"{name!r} is an alias of {own!r}; drop that by its name")

    for _ in range(_DROPS):
        # A swap is settled first, or a retired original would take the name back.
        helpers.drop_helpers(engine, names.helper_prefix("next", name))
        with suppress(DamagedDataError):
            swap.finish(engine, name)
        engine.drop(name)
        # A reindex may have renamed it away, just before it was dropped by its name.
        left = found and swap.find(engine, name)
        if not (found and left and swap.continues(left, found)):
            break
    else:
        raise CollectionBusyError(f"{name!r} keeps being reindexed; drop it again")

    served = helpers.helper_prefixes(found) if found else ()
    helpers.drop_helpers(engine, served)
    return served + helpers.drop_orphans(engine, name)


def plan_spec(
    capabilities: Capabilities,
    manifold: Manifold,
    sample: ArrayLike | None,
    *,
    vector: str,
    id_type: Any,
    index: Index,
) -> Spec:
    """The spec of a new collection. Cheap checks come before the fit."""
    if not isinstance(manifold, Manifold):
        raise InvalidInputError(f"expected a manifold such as SPD(n=5), got {manifold!r:.80}")
    manifold.to_spec()  # it refuses a manifold without a kind
    stored_width(manifold)  # and this, points that are too large
    key = as_id_type(id_type)
    index.require(capabilities)
    fitted = fit_adapter(manifold, sample, vector, index.use)
    return Spec.plan(fitted, key, index, capabilities, vector, sample)
