"""What an engine is made of, and which of the suite's tests need a part that some engines lack."""

from dataclasses import dataclass

import pytest

# By module or plugin: pieces of the ids of the tests that need it.
NEEDED_BY = {
    "lang-painless": [
        "script fields",
        "script_score",
        "test_export.py",
        "test_a_field_that_the_search_defines",
    ],
    "lang-mustache": ["template"],
    "search-pipeline-common": ["no pipeline", "test_a_default_pipeline_chooses"],
    "mapper-extras": ["scaled_float", "flat object"],
    "analysis-common": [
        "test_append_upserts_by_the_same_id",
        "test_a_spreadsheet_gets_types",
        "test_json_is_stored_as_written",
        "test_the_users_mapping_and_analyser_win",
        "test_the_installed_command_works",
    ],
}


@dataclass
class Engine:
    is_opensearch: bool
    version: tuple
    parts: set  # its modules and plugins

    @classmethod
    def of(cls, client):
        """Elastic's minimal server has no `GET /`, so this asks a node."""
        node = next(iter(client.nodes.info(metric="plugins")["nodes"].values()))
        version = tuple(map(int, node["version"].split("-")[0].split(".")))
        parts = {part["name"] for part in node["modules"] + node["plugins"]}
        return cls("build_flavor" not in node, version, parts)

    def needs(self, *parts):
        if absent := set(parts) - self.parts:
            pytest.skip(f"this engine lacks {' and '.join(sorted(absent))}")

    def skip_if_it_cannot_run(self, test_id):
        self.needs(*(part for part, ids in NEEDED_BY.items() if any(id in test_id for id in ids)))
