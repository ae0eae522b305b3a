"""Facts about common DCE-RPC interfaces, from C706 and Microsoft's open specifications, spelled as in Zeek's logs."""

from typing import NamedTuple


class Interface(NamedTuple):
    name: str
    operations: dict[int, str]  # by operation number


def _define_interface(name: str, prefix: str = "", operations: str = "") -> Interface:
    """Parse `operations`: names with consecutive numbers, without `prefix`. An integer sets the next number."""
    names, number = {}, 0
    for token in operations.split():
        if token.isdigit():
            number = int(token)
        else:
            names[number], number = prefix + token, number + 1
    return Interface(name, names)


_EFS_OPERATIONS = """OpenFileRaw ReadFileRaw WriteFileRaw CloseRaw EncryptFileSrv DecryptFileSrv QueryUsersOnFile
    QueryRecoveryAgents RemoveUsersFromFile AddUsersToFile"""
_REMOTE_UNKNOWN_OPERATIONS = "3 RemQueryInterface RemAddRef RemRelease"

# fmt: off
INTERFACES = {uuid: _define_interface(*definition) for uuid, *definition in (
    # C706
    ("e1af8308-5d1f-11c9-91a4-08002b14a0fa", "epmapper", "ept_",
     "insert delete lookup map lookup_handle_free inq_object mgmt_delete"),
    ("afa8bd80-7d8a-11c9-bef4-08002b102989", "mgmt", "",
     "inq_if_ids inq_stats is_server_listening stop_server_listening inq_princ_name"),
    # MS-SCMR
    ("367abb81-9844-35f1-ad32-98f038001003", "svcctl", "",
     """CloseServiceHandle ControlService DeleteService LockServiceDatabase QueryServiceObjectSecurity
     SetServiceObjectSecurity QueryServiceStatus SetServiceStatus UnlockServiceDatabase NotifyBootConfigStatus
     11 ChangeServiceConfigW CreateServiceW EnumDependentServicesW EnumServicesStatusW OpenSCManagerW OpenServiceW
     QueryServiceConfigW QueryServiceLockStatusW StartServiceW GetServiceDisplayNameW GetServiceKeyNameW
     23 ChangeServiceConfigA CreateServiceA EnumDependentServicesA EnumServicesStatusA OpenSCManagerA OpenServiceA
     QueryServiceConfigA QueryServiceLockStatusA StartServiceA GetServiceDisplayNameA GetServiceKeyNameA
     35 EnumServiceGroupW ChangeServiceConfig2A ChangeServiceConfig2W QueryServiceConfig2A QueryServiceConfig2W
     QueryServiceStatusEx EnumServicesStatusExA EnumServicesStatusExW 44 CreateServiceWOW64A CreateServiceWOW64W
     47 NotifyServiceStatusChange GetNotifyResults CloseNotifyHandle ControlServiceExA ControlServiceExW
     56 QueryServiceConfigEx 60 CreateWowService 64 OpenSCManager2"""),
    # MS-TSCH
    ("1ff70682-0a51-30e8-076d-740be8cee98b", "atsvc", "NetrJob", "Add Del Enum GetInfo"),
    ("86d35949-83c9-4044-b424-db363231fd0c", "ITaskSchedulerService", "SchRpc",
     """HighestVersion RegisterTask RetrieveTask CreateFolder SetSecurity GetSecurity EnumFolders EnumTasks
     EnumInstances GetInstanceInfo StopInstance Stop Run Delete Rename ScheduledRuntimes GetLastRunInfo GetTaskInfo
     GetNumberOfMissedRuns EnableTask"""),
    # MS-DRSR
    ("e3514235-4b06-11d1-ab04-00c04fc2dcd2", "drsuapi", "DRS",
     """Bind Unbind ReplicaSync GetNCChanges UpdateRefs ReplicaAdd ReplicaDel ReplicaModify VerifyNames GetMemberships
     InterDomainMove GetNT4ChangeLog CrackNames WriteSPN RemoveDsServer RemoveDsDomain DomainControllerInfo AddEntry
     ExecuteKCC GetReplInfo AddSidHistory GetMemberships2 ReplicaVerifyObjects GetObjectExistence QuerySitesByCost"""),
    # MS-NRPC
    ("12345678-1234-abcd-ef00-01234567cffb", "netlogon", "",
     """NetrLogonUasLogon NetrLogonUasLogoff NetrLogonSamLogon NetrLogonSamLogoff NetrServerReqChallenge
     NetrServerAuthenticate NetrServerPasswordSet NetrDatabaseDeltas NetrDatabaseSync NetrAccountDeltas NetrAccountSync
     NetrGetDCName NetrLogonControl NetrGetAnyDCName NetrLogonControl2 NetrServerAuthenticate2 NetrDatabaseSync2
     NetrDatabaseRedo NetrLogonControl2Ex NetrEnumerateTrustedDomains DsrGetDcName NetrLogonGetCapabilities
     26 NetrServerAuthenticate3 DsrGetDcNameEx DsrGetSiteName NetrLogonGetDomainInfo NetrServerPasswordSet2
     NetrServerPasswordGet NetrLogonSendToSam DsrAddressToSiteNamesW DsrGetDcNameEx2
     39 NetrLogonSamLogonEx DsrEnumerateDomainTrusts 45 NetrLogonSamLogonWithFlags NetrServerGetTrustInfo"""),
    # MS-SAMR
    ("12345778-1234-abcd-ef00-0123456789ac", "samr", "Samr",
     """Connect CloseHandle SetSecurityObject QuerySecurityObject 5 LookupDomainInSamServer EnumerateDomainsInSamServer
     OpenDomain QueryInformationDomain SetInformationDomain CreateGroupInDomain EnumerateGroupsInDomain
     CreateUserInDomain EnumerateUsersInDomain CreateAliasInDomain EnumerateAliasesInDomain GetAliasMembership
     LookupNamesInDomain LookupIdsInDomain OpenGroup QueryInformationGroup SetInformationGroup AddMemberToGroup
     DeleteGroup RemoveMemberFromGroup GetMembersInGroup SetMemberAttributesOfGroup OpenAlias QueryInformationAlias
     SetInformationAlias DeleteAlias AddMemberToAlias RemoveMemberFromAlias GetMembersInAlias OpenUser DeleteUser
     QueryInformationUser SetInformationUser ChangePasswordUser GetGroupsForUser QueryDisplayInformation
     44 GetUserDomainPasswordInformation 46 QueryInformationDomain2 QueryInformationUser2 QueryDisplayInformation2
     50 CreateUser2InDomain QueryDisplayInformation3 55 UnicodeChangePasswordUser2 GetDomainPasswordInformation
     Connect2 SetInformationUser2 62 Connect4 64 Connect5 RidToSid"""),
    # MS-LSAD and MS-LSAT
    ("12345778-1234-abcd-ef00-0123456789ab", "lsarpc", "Lsar",
     """Close 2 EnumeratePrivileges QuerySecurityObject SetSecurityObject 6 OpenPolicy QueryInformationPolicy
     SetInformationPolicy 10 CreateAccount EnumerateAccounts CreateTrustedDomain EnumerateTrustedDomains LookupNames
     LookupSids CreateSecret OpenAccount 28 OpenSecret SetSecret QuerySecret 36 EnumerateAccountRights AddAccountRights
     RemoveAccountRights 42 StorePrivateData RetrievePrivateData OpenPolicy2 GetUserName QueryInformationPolicy2
     50 EnumerateTrustedDomainsEx 57 LookupSids2 LookupNames2 68 LookupNames3 76 LookupSids3 LookupNames4"""),
    # MS-SRVS, MS-WKST and MS-DSSP
    ("4b324fc8-1670-01d3-1278-5a47bf6ee188", "srvsvc", "",
     """8 NetrConnectionEnum NetrFileEnum NetrFileGetInfo NetrFileClose NetrSessionEnum NetrSessionDel NetrShareAdd
     NetrShareEnum NetrShareGetInfo NetrShareSetInfo NetrShareDel NetrShareDelSticky NetrShareCheck NetrServerGetInfo
     NetrServerSetInfo NetrServerDiskEnum NetrServerStatisticsGet 28 NetrRemoteTOD 30 NetprPathType
     NetprPathCanonicalize NetprPathCompare NetprNameValidate NetprNameCanonicalize NetprNameCompare"""),
    ("6bffd098-a112-3610-9833-46c3f87e345a", "wkssvc", "Netr",
     "WkstaGetInfo WkstaSetInfo WkstaUserEnum 5 WkstaTransportEnum 20 GetJoinInformation 22 JoinDomain2 UnjoinDomain2"),
    ("3919286a-b10c-11d0-9ba8-00c04fd92ef5", "dssetup", "", "DsRolerGetPrimaryDomainInformation"),
    # MS-RRP
    ("338cd001-2244-31f1-aaaa-900038001003", "winreg", "",
     """OpenClassesRoot OpenCurrentUser OpenLocalMachine OpenPerformanceData OpenUsers BaseRegCloseKey BaseRegCreateKey
     BaseRegDeleteKey BaseRegDeleteValue BaseRegEnumKey BaseRegEnumValue BaseRegFlushKey BaseRegGetKeySecurity
     BaseRegLoadKey 15 BaseRegOpenKey BaseRegQueryInfoKey BaseRegQueryValue BaseRegReplaceKey BaseRegRestoreKey
     BaseRegSaveKey BaseRegSetKeySecurity BaseRegSetValue BaseRegUnLoadKey 26 BaseRegGetVersion OpenCurrentConfig
     31 BaseRegSaveKeyEx 35 BaseRegDeleteKeyEx"""),
    # MS-RPRN, MS-PAR, MS-EFSR, MS-DFSNM, MS-EVEN and MS-BKRP
    ("12345678-1234-abcd-ef00-0123456789ab", "spoolss", "Rpc",
     """EnumPrinters OpenPrinter 8 GetPrinter AddPrinterDriver EnumPrinterDrivers 17 StartDocPrinter 19 WritePrinter
     26 GetPrinterData 29 ClosePrinter 62 RemoteFindFirstPrinterChangeNotification
     65 RemoteFindFirstPrinterChangeNotificationEx 69 OpenPrinterEx 89 AddPrinterDriverEx"""),
    ("76f03f96-cdfd-44fc-a22c-64950a001209", "IRemoteWinspool", "RpcAsync", "OpenPrinter 39 AddPrinterDriver"),
    ("df1941c5-fe89-4e79-bf10-463657acf44d", "efsrpc", "EfsRpc", _EFS_OPERATIONS),
    ("c681d488-d850-11d0-8c52-00c04fd90f7e", "efsrpc2", "EfsRpc", _EFS_OPERATIONS),
    ("4fc742e0-4a10-11cf-8273-00aa004ae673", "netdfs", "NetrDfs", "4 GetInfo Enum 12 AddStdRoot RemoveStdRoot"),
    ("82273fdc-e32a-18c3-3f78-827929dc23ea", "eventlog", "Elfr", "ClearELFW BackupELFW CloseEL 7 OpenELW 10 ReadELW"),
    ("3dde7c30-165d-11d1-ab8f-00805f14db40", "BackupKey", "", "BackuprKey"),
    # MS-DCOM and MS-OAUT
    ("99fcfec4-5260-101b-bbcb-00aa0021347a", "IObjectExporter", "",
     "ResolveOxid SimplePing ComplexPing ServerAlive ResolveOxid2 ServerAlive2"),
    ("000001a0-0000-0000-c000-000000000046", "IRemoteSCMActivator", "", "3 RemoteGetClassObject RemoteCreateInstance"),
    ("4d9f4ab8-7d1c-11cf-861e-0020af6e7c57", "IActivation", "", "RemoteActivation"),
    ("00000131-0000-0000-c000-000000000046", "IRemUnknown", "", _REMOTE_UNKNOWN_OPERATIONS),
    ("00000143-0000-0000-c000-000000000046", "IRemUnknown2", "", _REMOTE_UNKNOWN_OPERATIONS + " RemQueryInterface2"),
    ("00020400-0000-0000-c000-000000000046", "IDispatch", "", "3 GetTypeInfoCount GetTypeInfo GetIDsOfNames Invoke"),
    ("00020401-0000-0000-c000-000000000046", "ITypeInfo", "",
     "3 GetTypeAttr GetTypeComp GetFuncDesc GetVarDesc GetNames 12 GetDocumentation"),
    ("00000001-0000-0000-c000-000000000046", "IClassFactory", "", "3 CreateInstance LockServer"),
    # MS-WMI
    ("f309ad18-d86a-11d0-a075-00c04fb68820", "IWbemLevel1Login", "",
     "3 EstablishPosition RequestChallenge WBEMLogin NTLMLogin"),
    ("d4781cd6-e5d3-44df-ad94-930efe48a887", "IWbemLoginClientID", "", "3 SetClientInfo"),
    ("9556dc99-828c-11cf-a37e-00aa003240c7", "IWbemServices", "",
     """3 OpenNamespace CancelAsyncCall QueryObjectSink GetObject GetObjectAsync PutClass PutClassAsync DeleteClass
     DeleteClassAsync CreateClassEnum CreateClassEnumAsync PutInstance PutInstanceAsync DeleteInstance
     DeleteInstanceAsync CreateInstanceEnum CreateInstanceEnumAsync ExecQuery ExecQueryAsync ExecNotificationQuery
     ExecNotificationQueryAsync ExecMethod ExecMethodAsync"""),
    ("027947e1-d731-11ce-a357-000000000001", "IEnumWbemClassObject", "", "3 Reset Next NextAsync Clone Skip"),
    ("1c1c45ee-4395-11d2-b60b-00104b703efd", "IWbemFetchSmartEnum", "", "3 GetSmartEnum"),
    ("423ec01e-2e35-11d2-b604-00104b703efd", "IWbemWCOSmartEnum", "", "3 Next"),
)}
# fmt: on


def get_interface(uuid: str) -> Interface:
    """Return the interface with `uuid`; for an unlisted one, `unknown-UUID` without operations."""
    return INTERFACES.get(uuid) or Interface(f"unknown-{uuid}", {})
