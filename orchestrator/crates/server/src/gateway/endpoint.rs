//! The paths that the gateway serves for a sandbox. Each is written here once, and parsed into an [`Endpoint`].

/// envd is E2B's daemon for commands and files.
pub const ENVD_PORT: u16 = 49983;
/// The code interpreter runs cells in contexts, as a notebook does.
pub const INTERPRETER_PORT: u16 = 49999;

/// An `Endpoint` is what a port and a path lead to.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Endpoint {
    EnvdHealth,
    /// This moves a file's content in or out.
    Files,
    /// This is a call to envd in the Connect protocol.
    Rpc(RpcMethod),
    UnknownEnvdPath,
    InterpreterHealth,
    Interpreter(InterpreterPath),
    /// This is any path of a server that runs in the sandbox.
    GuestPort(u16),
}

/// An `RpcMethod` is a method of one of envd's two services.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RpcMethod {
    Process(ProcessMethod),
    Filesystem(FilesystemMethod),
}

/// A `ProcessMethod` is a method of `process.Process`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProcessMethod {
    Start,
    Connect,
    StreamInput,
    List,
    SendInput,
    CloseStdin,
    Update,
    SendSignal,
    Unknown,
}

/// A `FilesystemMethod` is a method of `filesystem.Filesystem`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FilesystemMethod {
    Stat,
    MakeDir,
    Move,
    Remove,
    ListDir,
    WatchDir,
    CreateWatcher,
    GetWatcherEvents,
    RemoveWatcher,
    Unknown,
}

/// An `InterpreterPath` is a path of the code interpreter.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum InterpreterPath {
    Execute,
    Contexts,
    Context { id: String },
    RestartContext { id: String },
    Unknown,
}

impl Endpoint {
    /// Returns what `path` leads to on `port`.
    pub fn parse(port: u16, path: &str) -> Endpoint {
        match (port, path) {
            (ENVD_PORT, "/health") => Endpoint::EnvdHealth,
            (ENVD_PORT, "/files") => Endpoint::Files,
            (ENVD_PORT, _) => RpcMethod::parse(path).map_or(Endpoint::UnknownEnvdPath, Endpoint::Rpc),
            (INTERPRETER_PORT, "/health") => Endpoint::InterpreterHealth,
            (INTERPRETER_PORT, _) => Endpoint::Interpreter(InterpreterPath::parse(path)),
            _ => Endpoint::GuestPort(port),
        }
    }

    /// Says whether this call ends a command, or reads or ends a watcher. These must work when streams fill a share.
    pub fn frees_buffers(&self) -> bool {
        matches!(
            self,
            Endpoint::Rpc(
                RpcMethod::Process(ProcessMethod::SendSignal)
                    | RpcMethod::Filesystem(
                        FilesystemMethod::GetWatcherEvents | FilesystemMethod::RemoveWatcher
                    )
            )
        )
    }

    /// Says whether the sandbox's traffic token is enough to call this endpoint.
    ///
    /// That token is also given to those who may only reach a port, so it must never run code or touch files. E2B's
    /// clients send no other token to manage contexts.
    pub fn accepts_traffic_token(&self) -> bool {
        match self {
            Endpoint::GuestPort(_) | Endpoint::InterpreterHealth => true,
            Endpoint::Interpreter(path) => *path != InterpreterPath::Execute,
            Endpoint::EnvdHealth | Endpoint::Files | Endpoint::Rpc(_) | Endpoint::UnknownEnvdPath => false,
        }
    }
}

impl RpcMethod {
    fn parse(path: &str) -> Option<RpcMethod> {
        if let Some(name) = path.strip_prefix("/process.Process/") {
            return Some(RpcMethod::Process(match name {
                "Start" => ProcessMethod::Start,
                "Connect" => ProcessMethod::Connect,
                "StreamInput" => ProcessMethod::StreamInput,
                "List" => ProcessMethod::List,
                "SendInput" => ProcessMethod::SendInput,
                "CloseStdin" => ProcessMethod::CloseStdin,
                "Update" => ProcessMethod::Update,
                "SendSignal" => ProcessMethod::SendSignal,
                _ => ProcessMethod::Unknown,
            }));
        }
        let rest = path.strip_prefix("/filesystem.Filesystem/")?;
        Some(RpcMethod::Filesystem(match rest.rsplit('/').next()? {
            "Stat" => FilesystemMethod::Stat,
            "MakeDir" => FilesystemMethod::MakeDir,
            "Move" => FilesystemMethod::Move,
            "Remove" => FilesystemMethod::Remove,
            "ListDir" => FilesystemMethod::ListDir,
            "WatchDir" if !rest.contains('/') => FilesystemMethod::WatchDir,
            "CreateWatcher" => FilesystemMethod::CreateWatcher,
            "GetWatcherEvents" => FilesystemMethod::GetWatcherEvents,
            "RemoveWatcher" => FilesystemMethod::RemoveWatcher,
            _ => FilesystemMethod::Unknown,
        }))
    }
}

impl InterpreterPath {
    fn parse(path: &str) -> InterpreterPath {
        match path.split('/').take(5).collect::<Vec<_>>()[..] {
            ["", "execute"] => InterpreterPath::Execute,
            ["", "contexts"] => InterpreterPath::Contexts,
            ["", "contexts", id] => InterpreterPath::Context { id: id.into() },
            ["", "contexts", id, "restart"] => InterpreterPath::RestartContext { id: id.into() },
            _ => InterpreterPath::Unknown,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_traffic_token_reaches_ports_and_contexts_but_runs_no_code() {
        let accepts = |port, path| Endpoint::parse(port, path).accepts_traffic_token();
        for path in ["/health", "/files", "/process.Process/Start", "/filesystem.Filesystem/Stat", "/other"] {
            assert!(!accepts(ENVD_PORT, path), "{path}");
            assert!(accepts(8000, path), "{path}");
        }
        assert!(!accepts(INTERPRETER_PORT, "/execute"));
        assert!(accepts(INTERPRETER_PORT, "/contexts/a/restart"));
    }
}
