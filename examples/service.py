"""A retrieval service over one collection.

MANIFOLD_MILVUS_URI=eeg.db COLLECTION=trials uvicorn examples.service:app
"""

import asyncio
import os
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from manifold_milvus import AsyncManifoldClient, InvalidInputError, ManifoldMilvusError, warm_up

Point = list[float] | list[list[float]]


class Search(BaseModel):
    points: list[Point] = Field(max_length=256)
    limit: int = Field(default=10, ge=1, le=1000)
    # Callers send a value and never an expression, so they cannot widen the filter.
    label: str | int | None = None


class Row(BaseModel):
    point: Point
    label: str | int


@asynccontextmanager
async def lifespan(app: FastAPI):
    await asyncio.to_thread(warm_up)
    uri, token = os.environ["MANIFOLD_MILVUS_URI"], os.environ.get("MILVUS_TOKEN", "")
    async with AsyncManifoldClient(uri, token=token) as client:
        yield {"client": client, "collection": os.environ["COLLECTION"]}


app = FastAPI(title="Geodesic search", lifespan=lifespan)


@app.exception_handler(ManifoldMilvusError)
async def explain(_: Request, error: ManifoldMilvusError):
    if isinstance(error, InvalidInputError):
        return JSONResponse({"detail": str(error)}, status_code=422)
    return JSONResponse({"detail": type(error).__name__}, status_code=503)


@app.post("/search")
async def search(body: Search, request: Request):
    results = await request.state.client.search(
        request.state.collection,
        body.points,
        limit=body.limit,
        filter="" if body.label is None else "label == {label}",
        filter_params={"label": body.label},
        output_fields=["label"],
    )
    return {"hits": list(results), "certified": results.certified.tolist()}


@app.put("/rows/{id}")
async def put(id: int, row: Row, request: Request):
    return await request.state.client.upsert(
        request.state.collection, {"id": id, **row.model_dump()}
    )
