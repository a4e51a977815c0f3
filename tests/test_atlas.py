import pytest

from parity.jobs.atlas import atlas_of
from parity.selection import Selection
from tests.cli import run_parity


def classes(entry):
    return [set(agreement.references) for agreement in entry.classes]


def test_finds_the_miscompiled_q5_0_dot():
    run = run_parity("atlas", "-k", "matmul and (q5_0 or q8_0) and not blk")
    outliers = {
        entry["op"]: [it["references"] for it in entry["outliers"] if not it["excuse"]] for entry in run.json["entries"]
    }
    with_i8mm = ("neon-i8mm", "sve-128", "sve-256")
    wrong = [f"{build}/{path}" for path in ("vec_dot", "batch") for build in with_i8mm]
    wrong += [f"{build}/generic" for build in ("zen4", *with_i8mm)]
    assert outliers == {"matmul Q5_0": [wrong], "matmul Q8_0": []}
    assert "outside the bound: matmul Q5_0 in neon-i8mm, sve-128, sve-256 (vec_dot, batch); zen4, " in run.out


def test_x86_has_five_classes_of_q4_0_dot():
    (entry,) = atlas_of(selection=Selection("matmul and q4_0 and not blk")).entries
    builds = [
        {name.removesuffix("/vec_dot") for name in members if name.endswith("/vec_dot")} for members in classes(entry)
    ]
    assert [members for members in builds if members] == [
        {"x64"},
        {"sse42"},
        {"sandybridge", "ivybridge"},
        {"piledriver"},
        {"haswell", "skylakex", "zen4"},
        {"neon"},
        {"neon-dotprod", "neon-i8mm"},
        {"sve-128"},
        {"sve-256"},
    ]
    # The two-row dot is x64's sum with the scales multiplied first, and those products are nearly always exact.
    (two_rows,) = (it for it in entry.classes if "neon-i8mm/two_rows" in it.references)
    assert 0 < two_rows.share_differing < 0.05
    others = [it for it in entry.classes[1:] if it != two_rows]
    assert all(0 < it.largest_difference < 1e-5 and it.share_differing > 0.3 for it in others)


def test_a_users_build(conda_llama):
    (entry,) = atlas_of(conda_llama, selection=Selection("matmul and q4_k and blocks")).entries
    assert classes(entry) == [{"local/vec_dot", "local/batch", "local/generic"}]


def test_live_variants_show_the_miscompile(pinned_llama, pinned_build):
    builds = [pinned_build(name).name for name in ("haswell", "cascadelake")]
    atlas = atlas_of(pinned_llama, builds=builds, selection=Selection("matmul and q5_0 and one-block"))
    if atlas.failures or "12.2" not in atlas.fingerprints[0].compiler:
        pytest.skip(f"needs a VNNI variant built by GCC 12.2 that runs here: {atlas.failures}")
    assert [it.references for it in atlas.entries[0].outliers] == [("cascadelake/generic",)]
