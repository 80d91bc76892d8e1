//! Why a request got no ordinary reply.

#[derive(Debug)]
pub enum Error {
    /// The configuration does not allow it, or it is not possible now. Nothing ran.
    Refused(String),
    Failed(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for Error {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

pub fn refuse<T>(reason: impl Into<String>) -> Result<T, Error> {
    Err(Error::Refused(reason.into()))
}

impl Error {
    pub fn into_message(self) -> String {
        match self {
            Self::Refused(reason) => reason,
            Self::Failed(error) => format!("{error:#}"),
        }
    }
}
