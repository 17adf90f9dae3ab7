//! What sort of holder a root of the walk is.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Variable,
    /// A reference that the user did not ask for, and that `free_all()` may drop.
    Hidden,
    /// The running frames of the thread that called us.
    Caller,
    /// Another thread. It is busy unless it is waiting in the standard library or the shell.
    Thread {
        busy: bool,
    },
    /// A module's globals.
    Library,
    /// What was registered with the shell: callbacks, magics, formatters.
    Shell,
    Native,
    Garbage,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Variable => "variable",
            Self::Hidden => "hidden",
            Self::Caller | Self::Thread { .. } => "thread",
            Self::Library => "library",
            Self::Shell => "shell",
            Self::Native => "native",
            Self::Garbage => "garbage",
        }
    }
}
