"""Lite behind a gRPC server that calls itself another Milvus, and keeps that one's documented ways.

It simulates the servers that cannot be run here. What it does was read in their docs and source.
A number after "#" is an issue or a pull request of milvus-io/milvus.
"""

import json
import random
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
import pytest
from milvus_lite import MilvusLite
from milvus_lite.adapter.grpc.servicer import MilvusServicer
from milvus_lite.exceptions import MilvusLiteError
from milvus_lite.search.filter import ast
from milvus_lite.search.filter import eval as backends
from milvus_lite.search.filter.eval import python_backend
from milvus_lite.search.filter.exceptions import FilterError
from ml_dtypes import bfloat16
from pymilvus.client.cache import GlobalCache
from pymilvus.grpc_gen import common_pb2, schema_pb2
from pymilvus.grpc_gen import milvus_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["MilvusService"]
RESERVED_PROPERTIES = {"max_field_id": "107", "namespace.sharding.enabled": "false"}
HOSTED = "Zilliz Cloud Vector Database(Compatible with Milvus 2.6)"
NARROW = {"Float16Vector": np.float16, "BFloat16Vector": bfloat16}
RATE_LIMIT, DUPLICATE_INDEX, BAD_PARAMETER = 8, 702, 1100
ISOLATION = "partitionkey.isolation"
TEXT = r'"(?:\\.|[^"\\])*"'


class RefusalError(Exception):
    pass


class Pretender:
    """``requests`` holds every message by verb, and ``denied`` the privileges that are lacking."""

    def __init__(self, lite, version, most_queries=16_384, most_hits=16_384, most_collections=999):
        self.lite, self.version = MilvusServicer(lite), version
        self.is_lite = version.startswith("milvus_lite")
        numbers = re.findall(r"\d+", "3.1" if version.startswith("master") else version)
        self.release = (2, 6, 99) if version == HOSTED else tuple(map(int, numbers))
        self.most_queries, self.most_hits = most_queries, most_hits
        self.most_collections, self.flush_seconds = most_collections, 0
        self.requests, self.denied, self.grants = defaultdict(list), set(), defaultdict(set)
        self._ids, self._clock, self._flushed_at = {}, count(2**58), {}
        self._written_at, self._cached_aliases = defaultdict(dict), defaultdict(set)
        self._lock = threading.Lock()
        # Lite has no narrow vectors, so a collection of float32 can be passed off as one.
        self.narrow_type = None
        # A cluster that is no longer the primary refuses writes, until the client connects anew.
        self.is_demoted = False
        self.lose_reply = None
        # A bug that nobody has found yet: it changes the filter of each query.
        self.misread = lambda text: text
        self.has_roles = version != HOSTED

    def answer(self, verb, request, context):
        if verb in self.denied:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, f"Privilege{verb}: permission deny")
        # Zilliz Cloud's list of unsupported APIs; it has roles only on its dedicated plans.
        if verb == "GetReplicas" and self.version == HOSTED:
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "GetReplicas is not supported")
        if verb in ("SelectRole", "SelectGrant") and not self.has_roles:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "not on this plan")
        with self._lock:
            self.requests[verb].append(type(request).FromString(request.SerializeToString()))
            try:
                reply = getattr(self, verb, partial(self._forward, verb))(request)
            except RefusalError as refusal:
                status = common_pb2.Status(code=refusal.args[0], reason=refusal.args[1])
                reply = SERVICE.methods_by_name[verb].output_type._concrete_class
                return status if reply is common_pb2.Status else reply(status=status)
        if verb == self.lose_reply:
            self.lose_reply = None
            context.abort(grpc.StatusCode.UNAVAILABLE, "the connection broke")
        return reply

    def GetVersion(self, request):
        return pb.GetVersionResponse(version=self.version)

    def Connect(self, request):
        self.is_demoted = False
        return self._forward("Connect", request)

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
        # internal/proxy/task.go, alterCollectionTask.PreExecute: a missing flag is read as false.
        describe = pb.DescribeCollectionRequest(collection_name=request.collection_name)
        former = _params(self._forward("DescribeCollection", describe).properties)
        if former.get(ISOLATION, "false") != _params(request.properties).get(ISOLATION, "false"):
            raise RefusalError(DUPLICATE_INDEX, "can not alter partition key isolation mode")
        return self._forward("AlterCollection", request)

    def DescribeCollection(self, request):
        reply = self._forward("DescribeCollection", request)
        if name := reply.schema.name:
            reply.collectionID = 0 if self.is_lite else self._ids[name]
            aliases = self._forward("ListAliases", pb.ListAliasesRequest(collection_name=name))
            # #51313: the proxy's cache keeps an alias that has moved away.
            if self.release < (2, 5, 17):
                self._cached_aliases.clear()
            self._cached_aliases[self._ids[name]].update(aliases.aliases)
            reply.aliases[:] = sorted(self._cached_aliases[self._ids[name]])
            for field in reply.schema.fields if self.narrow_type else ():
                if field.name == "embedding":
                    field.data_type = schema_pb2.DataType.Value(self.narrow_type)
            for key, value in RESERVED_PROPERTIES.items() if self.release >= (3,) else ():
                reply.properties.add(key=key, value=value)
        return reply

    def RenameCollection(self, request):
        if request.oldName not in self._ids:
            raise RefusalError(100, "collection not found")
        if self.release == (2, 5, 14):  # #43407: a rename can lose the collection
            return self.DropCollection(pb.DropCollectionRequest(collection_name=request.oldName))
        self._written_at[request.newName] = self._written_at.pop(request.oldName, {})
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
        roles = [request.role.name] if request.role.name else roles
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
        params = _params(request.extra_params)
        if "metric_type" not in params:  # of a scalar: Lite has one kind
            request.extra_params[-1].value = "INVERTED"
        elif "params" not in params:  # Lite reads them only when they are nested
            flat = {key: int(value) for key, value in params.items() if value.isdecimal()}
            request.extra_params.add(key="params", value=json.dumps(flat))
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
        if self.is_demoted:
            raise RefusalError(65535, "STREAMING_CODE_REPLICATE_VIOLATION")
        reply = self._dated(self._forward("Insert", request))
        ids = [*reply.IDs.int_id.data, *reply.IDs.str_id.data]
        self._written_at[request.collection_name] |= dict.fromkeys(ids, reply.timestamp)
        return reply

    def Delete(self, request):
        request.expr = self._expression(request.expr, request)
        return self._dated(self._forward("Delete", request))

    def Search(self, request):
        self._require_id(request, request.search_params)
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
        """As queryTask in internal/proxy/task_query.go."""
        self._require_id(request, request.query_params)
        request.expr = self.misread(self._expression(request.expr, request))
        params = _params(request.query_params)
        if "count(*)" in request.output_fields:
            key, ids = self._matching(request.collection_name, request.expr)  # it may refuse
            # Without a filter, Lite counts all partitions.
            if request.partition_names and not request.expr and not self.is_lite:
                request.expr = f"{key} in {json.dumps(ids, ensure_ascii=False)}"
        has_moments = params.get("iterator") == "True" and self.release >= (2, 5)
        if "limit" in params:
            limit = int(params["limit"])
            self._within("query result window", limit, self.most_hits)
            key, ids = self._matching(request.collection_name, request.expr)
            if has_moments and request.guarantee_timestamp:
                written_at = self._written_at[request.collection_name]
                ids = [id_ for id_ in ids if written_at[id_] <= request.guarantee_timestamp]
            # Only an iterator's rows are in order of key, and it may stop where a segment ends.
            ids.sort(reverse=params.get("iterator") != "True")
            if params.get("reduce_stop_for_best") == "True" and len(ids) > 4:
                limit = min(limit, len(ids) * 3 // 4)
            request.expr = f"{key} in {json.dumps(ids[:limit], ensure_ascii=False)}"
            del request.query_params[:]
        reply = self._forward("Query", request)
        if has_moments and not request.guarantee_timestamp:
            reply.session_ts = next(self._clock)
        self._narrow(reply.fields_data)
        return reply

    def _matching(self, name, text):
        collection = self.lite._db.get_collection(name)
        key = collection.pk_field
        try:
            return key, [row[key] for row in collection.query(text or None, [key])]
        except FilterError as error:
            raise RefusalError(BAD_PARAMETER, f"cannot parse expression, error: {error}") from None
        except MilvusLiteError as error:
            raise RefusalError(65535, str(error)) from None

    def _require_id(self, request, params):
        wanted = _params(params).get("collection_id")
        name = self.lite._db.resolve_collection_name(request.collection_name)
        if name not in self._ids:
            raise RefusalError(100, "collection not found")
        if wanted and self.release >= (2, 5) and int(wanted) != self._ids[name]:
            raise RefusalError(BAD_PARAMETER, "alias or database may have changed")

    def _narrow(self, columns):
        for column in columns if self.narrow_type else ():
            if column.field_name == "embedding":
                data = np.array(column.vectors.float_vector.data, NARROW[self.narrow_type])
                setattr(column.vectors, self.narrow_type.lower()[:-6] + "_vector", data.tobytes())

    @property
    def _grants_follow(self):
        return self.release >= (2, 6, 12)

    def _forward(self, verb, request):
        return getattr(self.lite, verb)(request, mock.MagicMock())

    def _dated(self, reply):
        reply.timestamp = next(self._clock)
        return reply

    def _expression(self, text, request):
        """The text that makes Lite do what this server would."""
        assert not request.expr_template_values
        if self.is_lite:
            return text
        if self.release < (2, 5):
            return _unescaped(text)
        self._check_grammar(re.sub(TEXT, '""', text))
        # convertHanToASCII in planparserv2/utils.go writes four digits for each character.
        text = re.sub("[\U00020000-\U0002ffff]", "?", text)
        return self._without_what_lite_lacks(_unescaped(text), request.collection_name)

    def _check_grammar(self, text):
        """As planparserv2/Plan.g4, of a text whose strings are emptied."""
        is_keyword = re.search(r'\b(iso|interval|threshold)\b(?! "")', text, re.IGNORECASE)
        tests_null = re.search(r"\bis (not )?null", text)
        is_sample_last = re.fullmatch(r"(?!.*random_sample).*|.*random_sample\([.\d]+\)\)?", text)
        if is_keyword or (tests_null and self.release < (2, 5, 4)) or not is_sample_last:
            raise RefusalError(BAD_PARAMETER, "cannot parse expression, error: mismatched input")

    def _without_what_lite_lacks(self, text, name):
        def among(keep):
            collection = self.lite._db.get_collection(name)
            ids = [row[collection.pk_field] for row in collection.query() if keep(row)]
            return f"{collection.pk_field} in {json.dumps(ids)}"

        def sampled(found):
            return among(lambda row: random.random() < float(found[1]))

        def phrase(found):
            return among(lambda row: json.loads(found[2]) in row[found[1]])

        def regex(found):
            return among(lambda row: re.search(json.loads(found[2]), row[found[1]]))

        def listed(found):
            values = map(partial(json.dumps, ensure_ascii=False), json.loads(found[2]))
            return "(" + " or ".join(f"{found[1]} == {value}" for value in values) + ")"

        text = re.sub(rf"([$\w]+(?:\[{TEXT}\])+) in (\[(?:{TEXT}|[^\]])*\])", listed, text)
        text = re.sub(r"random_sample\(([.\d]+)\)", sampled, text)
        text = re.sub(rf"phrase_match\((\w+), ({TEXT})\)", phrase, text)
        return re.sub(rf"(\w+) =~ ({TEXT})", regex, text)

    def _within(self, name, value, most):
        if value > most:
            reason = f"{name} [{value}] is invalid, it should be in range [1, {most}]"
            raise RefusalError(BAD_PARAMETER, reason)

    def _refuse_reserved(self, properties):
        for key in _params(properties).keys() & RESERVED_PROPERTIES.keys():
            raise RefusalError(BAD_PARAMETER, f"{key} is reserved")


def _params(pairs):
    return {pair.key: pair.value for pair in pairs}


def _unescaped(text):
    """A server reads a string by Go's strconv.Unquote, which knows \\U. Lite does not."""

    def character(found):
        return chr(int(found[1], 16)) if found[1] else found[0]

    return re.sub(r"\\U([0-9a-f]{8})|\\.", character, text)


def _is_hollow(value):
    if isinstance(value, dict | list):
        return all(map(_is_hollow, value.values() if isinstance(value, dict) else value))
    return value is None


def _evaluator(release):
    """Lite's, with a server's treatment of JSON. None stands for unknown."""
    evaluate = python_backend._eval_row

    def as_a_server_would(node, row):
        # #44916 and #51143: a container of nothing but nulls does not exist.
        if isinstance(node, ast.IsNullOp) and node.from_exists and release >= (2, 6, 4):
            return not _is_hollow(evaluate(node.field, row))
        # #50699 and #50979: a test of a list is unknown of anything else.
        tests_list = isinstance(node, ast.ArrayContainsOp | ast.ArrayLengthOp)
        if tests_list and not isinstance(evaluate(node.value, row), list):
            return (
                None if release >= (2, 6, 20) else 0 if type(node) is ast.ArrayLengthOp else False
            )
        if isinstance(node, ast.ArrayContainsOp) and node.mode == "any":
            wanted = [evaluate(element, row) for element in node.values.elements]
            items = evaluate(node.value, row)
            return any(a == b and (a is True) == (b is True) for a in wanted for b in items)
        if isinstance(node, ast.CmpOp | ast.InOp):  # to Python, true is 1
            is_list = isinstance(node, ast.InOp)
            left = as_a_server_would(node.field if is_list else node.left, row)
            right = evaluate(
                (node.values.elements or [node.field])[0] if is_list else node.right, row
            )
            if isinstance(left, list | dict) or (type(left) is bool) != (type(right) is bool):
                return None
        return evaluate(node, row)

    return as_a_server_would


@contextmanager
def pretending(folder, version, **limits):
    """A ``Pretender`` that listens on loopback at its ``uri``."""
    with MilvusLite(str(folder)) as lite, pytest.MonkeyPatch.context() as patch:
        pretender = Pretender(lite, version, **limits)
        if not pretender.is_lite:
            patch.setattr(python_backend, "_eval_row", _evaluator(pretender.release))
            patch.setattr(backends, "evaluate_hybrid", python_backend.evaluate_python)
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
            # pymilvus remembers schemas by address, and a later server may get this port.
            GlobalCache.schema.clear()
