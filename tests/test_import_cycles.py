from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other():
    """Imports inside functions and under TYPE_CHECKING count too. A CycleError names the modules of a cycle."""
    graph = grimp.build_graph("parity", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())
    assert order.index("parity.errors") < order.index("parity.api")
