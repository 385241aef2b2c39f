"""Lite behind a gRPC server that calls itself another Milvus, and keeps that one's documented ways.

It simulates the servers that cannot be run here. What it does was read in their docs and source.
"""

import json
import re
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import count
from unittest import mock

import grpc
import numpy as np
from milvus_lite import MilvusLite
from milvus_lite.adapter.grpc.servicer import MilvusServicer
from milvus_lite.search.filter.eval import python_backend
from ml_dtypes import bfloat16
from pymilvus.grpc_gen import common_pb2, schema_pb2
from pymilvus.grpc_gen import milvus_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["MilvusService"]
RESERVED_PROPERTIES = {"max_field_id": "107", "namespace.sharding.enabled": "false"}
HOSTED = "Zilliz Cloud Vector Database(Compatible with Milvus 2.6)"
NARROW = {"Float16Vector": np.float16, "BFloat16Vector": bfloat16}
RATE_LIMIT, BAD_PARAMETER = 8, 1100


class RefusalError(Exception):
    pass


class Pretender:
    """``requests`` holds every message by verb, and ``denied`` the privileges that are lacking."""

    def __init__(self, lite, version, most_queries=16_384, most_hits=16_384, most_collections=999):
        self.lite, self.version = MilvusServicer(lite), version
        self.release = tuple(map(int, re.findall(r"\d+", version)))
        self.most_queries, self.most_hits = most_queries, most_hits
        self.most_collections, self.flush_seconds = most_collections, 0
        self.requests, self.denied, self.grants = defaultdict(list), set(), defaultdict(set)
        self._ids, self._clock, self._flushed_at = {}, count(1), {}
        self._lock = threading.Lock()
        # Lite has no narrow vectors, so a collection of float32 can be passed off as one.
        self.narrow_type = None

    def answer(self, verb, request, context):
        if verb in self.denied:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, f"Privilege{verb}: permission deny")
        with self._lock:
            self.requests[verb].append(type(request).FromString(request.SerializeToString()))
            try:
                return getattr(self, verb, partial(self._forward, verb))(request)
            except RefusalError as refusal:
                status = common_pb2.Status(code=refusal.args[0], reason=refusal.args[1])
                reply = SERVICE.methods_by_name[verb].output_type._concrete_class
                return status if reply is common_pb2.Status else reply(status=status)

    def GetVersion(self, request):
        return pb.GetVersionResponse(version=self.version)

    def AllocTimestamp(self, request):
        return pb.AllocTimestampResponse(timestamp=next(self._clock))

    def CreateCollection(self, request):
        self._refuse_reserved(request.properties)
        if len(self._ids) >= self.most_collections:
            raise RefusalError(102, "exceeded the limit number of collections")
        self._ids[request.collection_name] = next(self._clock)
        return self._forward("CreateCollection", request)

    def AlterCollection(self, request):
        self._refuse_reserved(request.properties)
        return self._forward("AlterCollection", request)

    def DescribeCollection(self, request):
        reply = self._forward("DescribeCollection", request)
        if name := reply.schema.name:
            reply.collectionID = self._ids[name]
            aliases = self._forward("ListAliases", pb.ListAliasesRequest(collection_name=name))
            reply.aliases[:] = aliases.aliases
            for field in reply.schema.fields if self.narrow_type else ():
                if field.name == "embedding":
                    field.data_type = schema_pb2.DataType.Value(self.narrow_type)
            for key, value in RESERVED_PROPERTIES.items() if self.release >= (3,) else ():
                reply.properties.add(key=key, value=value)
        return reply

    def RenameCollection(self, request):
        self._ids[request.newName] = self._ids.pop(request.oldName)
        if self._grants_follow:
            self.grants[request.newName] |= self.grants.pop(request.oldName, set())
        return self._forward("RenameCollection", request)

    def DropCollection(self, request):
        self._ids.pop(request.collection_name, None)
        if self._grants_follow:
            self.grants.pop(request.collection_name, None)
        return self._forward("DropCollection", request)

    def SelectRole(self, request):
        roles = {role for grants in self.grants.values() for role, _ in grants}
        return pb.SelectRoleResponse(results=[{"role": {"name": role}} for role in roles])

    def SelectGrant(self, request):
        entities = [
            {"db_name": "default", "object_name": name, "grantor": {"privilege": {"name": right}}}
            for name, grants in self.grants.items()
            for role, right in grants
            if role == request.entity.role.name
        ]
        return pb.SelectGrantResponse(entities=entities)

    def OperatePrivilegeV2(self, request):
        grant = request.role.name, request.grantor.privilege.name
        self.grants[request.collection_name].add(grant)
        return common_pb2.Status()

    def GetReplicas(self, request):
        return pb.GetReplicasResponse(
            replicas=[{"resource_group_name": "__default_resource_group"}]
        )

    def CreateIndex(self, request):
        if "metric_type" not in _params(request.extra_params):  # of a scalar: Lite has one kind
            request.extra_params[0].value = "INVERTED"
        return self._forward("CreateIndex", request)

    def Flush(self, request):
        (name,) = request.collection_names
        if time.monotonic() < self._flushed_at.get(name, 0) + self.flush_seconds:
            raise RefusalError(RATE_LIMIT, "rate limit exceeded[rate=0.1]")
        self._flushed_at[name] = time.monotonic()
        return self._forward("Flush", request)

    def Upsert(self, request):
        # Lite's insert is what replaces a row whole.
        names = ("collection_name", "partition_name", "fields_data", "num_rows")
        return self.Insert(pb.InsertRequest(**{name: getattr(request, name) for name in names}))

    def Insert(self, request):
        return self._dated(self._forward("Insert", request))

    def Delete(self, request):
        request.expr = self._expression(request.expr, request)
        return self._dated(self._forward("Delete", request))

    def Search(self, request):
        self._within("nq", request.nq, self.most_queries)
        self._within("topk", int(_params(request.search_params)["topk"]), self.most_hits)
        request.dsl = self._expression(request.dsl, request)
        request.output_fields[:] = request.output_fields or ["id"]
        if self.narrow_type:
            group = common_pb2.PlaceholderGroup.FromString(request.placeholder_group)
            (queries,) = group.placeholders
            if common_pb2.PlaceholderType.Name(queries.type) != self.narrow_type:
                raise RefusalError(BAD_PARAMETER, "vector type must be the same")
            wide = (np.frombuffer(value, NARROW[self.narrow_type]) for value in queries.values)
            queries.values[:] = [vector.astype("f4").tobytes() for vector in wide]
            queries.type = common_pb2.PlaceholderType.FloatVector
            request.placeholder_group = group.SerializeToString()
        reply = self._forward("Search", request)
        self._narrow(reply.results.fields_data)
        return reply

    def Query(self, request):
        """Only an iterator's rows are in order of key."""
        request.expr = self._expression(request.expr, request)
        params = _params(request.query_params)
        if "limit" in params:
            limit, fields = int(params["limit"]), list(request.output_fields)
            self._within("query result window", limit, self.most_hits)
            del request.query_params[:], request.output_fields[1:]
            found = self._forward("Query", request).fields_data
            scalars = found[0].scalars if found else schema_pb2.ScalarField()
            ids = [*scalars.long_data.data, *scalars.string_data.data]
            ids.sort(reverse=params.get("iterator") != "True")
            request.expr = f"{fields[0]} in {json.dumps(ids[:limit], ensure_ascii=False)}"
            request.output_fields[:] = fields
        reply = self._forward("Query", request)
        self._narrow(reply.fields_data)
        return reply

    def _narrow(self, columns):
        for column in columns if self.narrow_type else ():
            if column.field_name == "embedding":
                data = np.array(column.vectors.float_vector.data, NARROW[self.narrow_type])
                setattr(column.vectors, self.narrow_type.lower()[:-6] + "_vector", data.tobytes())

    @property
    def _grants_follow(self):
        return self.release >= (2, 6, 12) or self.version == HOSTED

    def _forward(self, verb, request):
        return getattr(self.lite, verb)(request, mock.MagicMock())

    def _dated(self, reply):
        reply.timestamp = next(self._clock)
        return reply

    def _expression(self, text, request):
        if self.release < (2, 5) or self.version.startswith("milvus_lite"):
            if request.expr_template_values:
                raise RefusalError(BAD_PARAMETER, "cannot parse expression")
            return text
        text = re.sub("[\U00020000-\U0002ffff]", "?", text)  # misread unless in a template
        for name, value in request.expr_template_values.items():
            held = getattr(value, value.WhichOneof("val"))
            if not isinstance(held, str):
                held = list(getattr(held, held.WhichOneof("data")).data)
            text = text.replace(f"{{{name}}}", json.dumps(held, ensure_ascii=False))
        request.expr_template_values.clear()
        return text

    def _within(self, name, value, most):
        if value > most:
            reason = f"{name} [{value}] is invalid, it should be in range [1, {most}]"
            raise RefusalError(BAD_PARAMETER, reason)

    def _refuse_reserved(self, properties):
        for key in _params(properties).keys() & RESERVED_PROPERTIES.keys():
            raise RefusalError(BAD_PARAMETER, f"{key} is reserved")


def _params(pairs):
    return {pair.key: pair.value for pair in pairs}


@contextmanager
def pretending(folder, version, **limits):
    """A ``Pretender`` that listens on loopback at its ``uri``."""
    evaluate = python_backend._eval_row

    def as_a_server_would(node, row):
        """Lite fails where ``in`` meets a list."""
        try:
            return evaluate(node, row)
        except TypeError:
            return False

    unmended = version.startswith("milvus_lite")
    with (
        MilvusLite(str(folder)) as lite,
        mock.patch.object(python_backend, "_eval_row", evaluate if unmended else as_a_server_would),
    ):
        pretender = Pretender(lite, version, **limits)
        handlers = {
            method.name: grpc.unary_unary_rpc_method_handler(
                partial(pretender.answer, method.name),
                method.input_type._concrete_class.FromString,
                method.output_type._concrete_class.SerializeToString,
            )
            for method in SERVICE.methods
        }
        options = [("grpc.max_receive_message_length", 2**26)]
        server = grpc.server(ThreadPoolExecutor(8), options=options)
        service = grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)
        server.add_generic_rpc_handlers([service])
        pretender.uri = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        try:
            yield pretender
        finally:
            server.stop(0).wait()
