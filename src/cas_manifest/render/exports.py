"""Every object of a lineage as JSON for other programs: node-link, or W3C PROV-JSON."""

import json
import math
from collections import defaultdict
from datetime import datetime
from itertools import count
from typing import Any
from urllib.parse import quote

from cas_manifest.format.runs import RUN_SOURCE
from cas_manifest.format.shapes import OUTPUT_RUN, OUTPUT_VALUE
from cas_manifest.render.graphs import Object, Objects
from cas_manifest.render.lineage import Lineage
from cas_manifest.store.notes import Note
from cas_manifest.support.compat import cycle_collector_paused
from cas_manifest.support.text import finite

_encode = json.JSONEncoder(allow_nan=False).encode
_PREFIXES = {
    "id": "urn:cas-manifest:id:",
    "cas": "urn:cas-manifest:term:",
    "param": "urn:cas-manifest:param:",
    "metric": "urn:cas-manifest:metric:",
}
_COLLECTION = {"$": "prov:Collection", "type": "prov:QUALIFIED_NAME"}

Record = dict[str, Any]


def to_node_link(view: Lineage) -> str:
    """Return JSON for `networkx.node_link_graph(data, edges="edges")`, one node or edge a line."""
    nodes = (
        {"id": object_id}
        | {name: fact for name, fact in obj._asdict().items() if name != "links"}
        | ({"notes": list(map(_note, view.notes[object_id]))} if object_id in view.notes else {})
        for object_id, obj in view.objects.items()
    )
    edges = (
        {"source": object_id, "target": target, "fields": paths}
        for object_id, obj in view.objects.items()
        for target, paths in obj.links.items()
    )
    head = json.dumps({"directed": True, "multigraph": False, "graph": {"roots": view.roots}})
    node_lines, edge_lines = (",\n".join(map(_strict_json, items)) for items in (nodes, edges))
    return f'{head[:-1]},\n"nodes": [\n{node_lines}\n],\n"edges": [\n{edge_lines}\n]}}\n'


def _note(note: Note) -> Record:
    time = note.time.isoformat()
    return {"key": note.key or None, "value": note.value, "by": note.by, "time": time}


def _strict_json(value: object) -> str:
    """Encode `value` as standard JSON, in which `NaN` and `Infinity` become strings."""
    try:
        return _encode(value)
    except ValueError:
        return _encode(finite(value))


@cycle_collector_paused()
def to_prov_json(view: Lineage) -> str:
    """Return W3C PROV-JSON. Runs become activities, other objects entities, and Refs relations."""
    document: dict[str, dict[str, Any]] = defaultdict(dict, prefix=_PREFIXES)
    numbers = count(1)
    for object_id, obj in view.objects.items():
        section, describe = ("activity", _activity) if obj.is_run else ("entity", _entity)
        facts = {name: value for name, value in describe(obj).items() if value is not None}
        if notes := view.notes.get(object_id):
            facts["cas:note"] = [note.text for note in notes]
        document[section][_qualified("id", object_id)] = facts
        for target, paths in obj.links.items():
            for path in paths:
                relation, record = _relation(view.objects, object_id, path, target)
                document[relation][f"_:r{next(numbers)}"] = record
    return _strict_json(document) + "\n"


def _relation(objects: Objects, holder_id: str, path: str, target_id: str) -> tuple[str, Record]:
    holder, target = objects[holder_id], objects[target_id]
    holder_name, name = _qualified("id", holder_id), _qualified("id", target_id)
    role = holder.name_of_link(path)
    if holder.is_output and path == OUTPUT_RUN and target.is_run:
        ends = {"prov:entity": holder_name, "prov:activity": name}
        return "wasGeneratedBy", ends | {"prov:role": role}
    if (holder.works_from(path) or (holder.is_run and path == RUN_SOURCE)) and not target.is_run:
        return "used", {"prov:activity": holder_name, "prov:entity": name, "prov:role": role}
    if holder.is_run or target.is_run:
        ends = {"prov:influencee": holder_name, "prov:influencer": name}
        return "wasInfluencedBy", ends | {"cas:field": path}
    if holder.is_output and path == OUTPUT_VALUE:
        return "specializationOf", {"prov:specificEntity": holder_name, "prov:generalEntity": name}
    if holder.is_folder:
        return "hadMember", {"prov:collection": holder_name, "prov:entity": name}
    ends = {"prov:generatedEntity": holder_name, "prov:usedEntity": name}
    return "wasDerivedFrom", ends | {"cas:field": path}


def _entity(obj: Object) -> Record:
    return {
        "prov:label": obj.tags[0] if obj.tags else obj.field("name", str),
        "prov:type": _COLLECTION if obj.is_folder else None,
        "cas:kind": obj.kind,
        "cas:class": obj.type,
        "cas:size": obj.size,
        "cas:tag": obj.tags or None,
    }


def _activity(obj: Object) -> Record:
    run = obj.as_run
    record: Record = {
        "prov:label": run.step or None,
        "prov:startTime": _time(run.started),
        "prov:endTime": _time(run.finished),
        "cas:commit": run.commit,
        "cas:tag": obj.tags or None,
    }
    for prefix, values in (("param", run.params), ("metric", run.metrics)):
        for name, value in values.items():
            record[_qualified(prefix, name)] = _literal(value)
    return record


def _literal(value: object) -> object:
    if isinstance(value, float) and not math.isfinite(value):
        return {"$": json.dumps(value).replace("Infinity", "INF"), "type": "xsd:double"}
    return value if isinstance(value, str | int | float) else json.dumps(value)


def _time(text: str | None) -> str | None:
    try:
        return datetime.fromisoformat(text or "").isoformat()
    except ValueError:
        return None


def _qualified(prefix: str, text: str) -> str:
    plain = text.isascii() and text.isalnum()
    return f"{prefix}:{text if plain else quote(text, safe='', errors='surrogatepass')}"
