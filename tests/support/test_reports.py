from pydantic import ConfigDict

from cas_manifest import Registerable, Tags, collect_garbage, copy_closure, verify
from tests.support.artifacts import NO_GRACE, blob, item


def test_reports_display_as_tables_in_which_text_stays_text(local, make_store):
    class Odd(Registerable):
        model_config = ConfigDict(title="<script>")

    leaf = blob(local, b"leaf")
    Tags(local)["x"] = item(local, "x", leaf)
    Odd().self_dump(local)
    assert "<td>copied</td><td>2</td>" in copy_closure(local, make_store(), "x")._repr_html_()
    assert "<td>&lt;script&gt;</td>" in collect_garbage(local, grace=NO_GRACE)._repr_html_()
    local.delete(leaf)
    assert f"<td>missing</td><td>{leaf}</td>" in verify(local)._repr_html_()
