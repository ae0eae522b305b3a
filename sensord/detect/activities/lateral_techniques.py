"""Protocol facts: the remote operations that run code on a Windows host or take its secrets.

They follow from Microsoft's open specifications. Nothing here names a tool. A confidence is a judgement of how rarely
administration uses the operation, not a measured rate.
"""

from typing import NamedTuple


class Technique(NamedTuple):
    stage: str
    action: str  # completes "HOST ..."
    confidence: float


# fmt: off
TECHNIQUES = {technique.stage: technique for technique in (
    Technique("service creation", "created a service", 0.95),
    Technique("service change", "changed the configuration of a service", 0.8),
    Technique("service control", "started or stopped a service", 0.6),
    Technique("scheduled task", "registered or ran a scheduled task", 0.9),
    Technique("wmi execution", "called a WMI method or stored a WMI object", 0.8),
    Technique("dcom execution", "called a method of a DCOM automation object", 0.8),
    Technique("winrm", "opened a WinRM session", 0.6),
    Technique("registry write", "wrote to the registry", 0.6),
    Technique("registry dump", "saved a registry hive to a file", 0.95),
    Technique("executable copy", "wrote an executable to an administrative share", 0.9),
    Technique("printer driver", "installed a printer driver", 0.6),
    Technique("forced authentication", "opened a raw EFS file, which can force a login elsewhere", 0.8),
    Technique("event log clearing", "cleared an event log", 0.9),
    Technique("path overflow", "sent an oversized path to the Server service", 0.95),
    Technique("smb exploit", "sent bulk data to IPC$ over SMB 1 without opening a pipe", 0.9),
    Technique("dcsync", "is not known as a domain controller, but requested directory replication", 0.95),
    Technique("zerologon", "tried to authenticate to Netlogon with a constant challenge or repeatedly", 0.99),
    Technique("kerberoasting", "requested RC4 tickets for several service accounts within a minute", 0.9),
)}

# By interface and operation, as dce_rpc.log names them
RPC_STAGES = {
    (interface, operation): stage
    for stage, interface, operations in (
        ("service creation", "svcctl",
         "CreateServiceA CreateServiceW CreateServiceWOW64A CreateServiceWOW64W CreateWowService"),
        ("service change", "svcctl", "ChangeServiceConfigA ChangeServiceConfigW"),
        ("service control", "svcctl", "StartServiceA StartServiceW ControlService ControlServiceExA ControlServiceExW"),
        ("scheduled task", "atsvc", "NetrJobAdd"),
        ("scheduled task", "ITaskSchedulerService", "SchRpcRegisterTask SchRpcRun"),
        ("wmi execution", "IWbemServices",
         "ExecMethod ExecMethodAsync PutClass PutClassAsync PutInstance PutInstanceAsync"),
        ("dcom execution", "IDispatch", "Invoke"),
        ("registry write", "winreg", "BaseRegSetValue BaseRegRestoreKey BaseRegReplaceKey"),
        ("registry dump", "winreg", "BaseRegSaveKey BaseRegSaveKeyEx"),
        ("printer driver", "spoolss", "RpcAddPrinterDriverEx"),
        ("printer driver", "IRemoteWinspool", "RpcAsyncAddPrinterDriver"),
        ("forced authentication", "efsrpc2", "EfsRpcOpenFileRaw"),
        ("event log clearing", "eventlog", "ElfrClearELFW"),
        ("path overflow", "srvsvc", "NetprPathCanonicalize NetprPathCompare"),
        ("dcsync", "drsuapi", "DRSGetNCChanges"),
        ("zerologon", "netlogon", "NetrServerReqChallenge NetrServerAuthenticate2 NetrServerAuthenticate3"),
    )
    for operation in operations.split()
}
# fmt: on
DIRECTORY_LOOKUP = "DRSDomainControllerInfo"  # a replication partner already knows the controller's GUID
MAX_PATH_REQUEST_BYTES = 600  # MAX_PATH (260) UTF-16 characters and the other arguments
EXECUTABLE_SUFFIXES = (".exe", ".dll", ".sys", ".scr", ".com", ".bat", ".cmd", ".ps1", ".vbs", ".hta", ".msi")
# Service classes that a computer account owns. Its password is random, so its tickets are not worth cracking.
MACHINE_SERVICE_CLASSES = frozenset(
    (
        "krbtgt",
        "host",
        "cifs",
        "ldap",
        "gc",
        "dns",
        "rpcss",
        "termsrv",
        "wsman",
        "restrictedkrbhost",
        "protectedstorage",
    )
)
