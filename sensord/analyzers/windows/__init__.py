"""Windows protocols. `kerberos`, `dce_rpc` and `smb` are analyzers; `ntlm` is a nested protocol."""
