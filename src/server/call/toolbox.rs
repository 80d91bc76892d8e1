//! Which tools there are, and who may see each.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::join_all;

use super::description::Description;
use super::events::Call;
use super::summary::restore;
use super::tool::{Availability, Entry};
use crate::base::text::one_line;
use crate::protocol::error::{Error, Kind};
use crate::server::audit::activity::{Activity, Category};
use crate::server::oauth::scope::{Scope, Scopes};

pub struct Toolbox {
    /// The tools that never change, in the order of the list.
    pub fixed: Vec<Arc<Entry>>,
    sources: Vec<Arc<dyn ToolSource>>,
}

/// Tools whose names are not known until the server runs.
#[async_trait]
pub trait ToolSource: Send + Sync {
    async fn list(&self, scopes: Scopes) -> Vec<Entry>;

    /// `None` if the name is not one of its tools.
    async fn find(&self, name: &str, scopes: Scopes) -> Option<std::result::Result<Entry, Refusal>>;

    /// The tool may be gone by now.
    fn describe(&self, call: &Call) -> Option<Description>;
}

/// A call that was turned away before it acted.
pub enum Refusal {
    UnknownTool(String),
    Scope(Scope),
    Other(Error),
}

impl Toolbox {
    pub fn new(fixed: Vec<Entry>, sources: Vec<Arc<dyn ToolSource>>) -> Self {
        Self { fixed: fixed.into_iter().map(Arc::new).collect(), sources }
    }

    /// The tools that these scopes cover, in a stable order.
    pub async fn list(&self, scopes: Scopes) -> Vec<Arc<Entry>> {
        let mut tools = self.fixed.clone();
        let changing = join_all(self.sources.iter().map(|source| source.list(scopes))).await;
        tools.extend(changing.into_iter().flatten().map(Arc::new));
        tools.retain(|tool| tool.availability == Availability::Listed && scopes.allows(tool.scope));
        tools
    }

    /// Looks without asking any source.
    pub fn find_fixed(&self, name: &str) -> Option<Arc<Entry>> {
        self.fixed.iter().find(|tool| tool.name == name && tool.availability != Availability::Off).cloned()
    }

    pub async fn find(&self, name: &str, scopes: Scopes) -> std::result::Result<Arc<Entry>, Refusal> {
        if let Some(tool) = self.find_fixed(name) {
            return Ok(tool);
        }
        for source in &self.sources {
            if let Some(found) = source.find(name, scopes).await {
                return found.map(Arc::new);
            }
        }
        Err(Refusal::UnknownTool(one_line(name, 64)))
    }

    /// A recorded call's entry on the activity page. Unless it `was_done`, the title says that it was tried.
    pub fn activity(&self, call: &Call, was_done: bool) -> Activity {
        let tool = self.fixed.iter().find(|tool| tool.name == call.tool);
        let own = tool.and_then(|tool| (tool.describe)(restore(&tool.params, &call.arguments)));
        match own.or_else(|| self.sources.iter().find_map(|source| source.describe(call))) {
            Some(description) => description.into_activity(&call.arguments, was_done),
            None => Activity::new(Category::Other, "Called an unknown tool", &call.tool),
        }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl Refusal {
    pub fn error(&self) -> Error {
        match self {
            Self::UnknownTool(name) => {
                Error::new(Kind::NotFound, format!("There is no tool `{name}`. List the tools again."))
            }
            Self::Scope(scope) => Error::invalid(format!(
                "This call needs the scope `{}`, which this token lacks. The owner can grant it by connecting again.",
                scope.name()
            )),
            Self::Other(error) => error.clone(),
        }
    }
}
