"""sensord: a network sensor that meters flows, learns unknown protocols and explains its alerts.

These names are its Python API (docs/python.md). Plugins import theirs from `sensord.hooks`.
"""

from sensord.version import __version__ as __version__
lazy from sensord.api.analysis import Analysis, analyze
lazy from sensord.api.flows import FlowReader
lazy from sensord.api.hunting import hunt
lazy from sensord.api.inspection import Inspection, inspect
lazy from sensord.api.models import load_model
lazy from sensord.api.plugins import Trial, try_plugin
lazy from sensord.api.protocols import Findings, infer_protocols
lazy from sensord.api.results import Activity, Results, load_results
lazy from sensord.api.training import Classified, Taught, classify, teach, train
lazy from sensord.config import Config, load_config
lazy from sensord.detect.model import Model
lazy from sensord.errors import SensordError
lazy from sensord.hunting.views import Views
lazy from sensord.incidents.incident import Incident

__all__ = [
    "Activity",
    "Analysis",
    "Classified",
    "Config",
    "Findings",
    "FlowReader",
    "Incident",
    "Inspection",
    "Model",
    "Results",
    "SensordError",
    "Taught",
    "Trial",
    "Views",
    "analyze",
    "classify",
    "hunt",
    "infer_protocols",
    "inspect",
    "load_config",
    "load_model",
    "load_results",
    "teach",
    "train",
    "try_plugin",
]
