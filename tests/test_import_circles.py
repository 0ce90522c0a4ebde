import grimp


def test_no_module_leads_back_to_itself():
    """Imports inside functions and under TYPE_CHECKING count."""
    graph = grimp.build_graph("probekit", cache_dir=None)
    circles = [
        (module, imported)
        for module in graph.modules
        for imported in graph.find_modules_directly_imported_by(module)
        if graph.chain_exists(imported, module)
    ]
    assert circles == []
