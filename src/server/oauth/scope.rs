//! What a token may do.

use std::fmt;

use crate::protocol::rights::Rights;

#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Scope {
    Host,
    Sandbox,
    Git,
    Github,
    #[strum(serialize = "prod:read")]
    ProdRead,
    #[strum(serialize = "prod:write")]
    ProdWrite,
}

impl Scope {
    pub const ALL: [Self; 6] = [Self::Host, Self::Sandbox, Self::Git, Self::Github, Self::ProdRead, Self::ProdWrite];

    pub fn name(self) -> &'static str {
        self.into()
    }

    /// The scope's name on the owner's pages.
    pub fn title(self) -> &'static str {
        match self {
            Self::Host => "Use the workspace",
            Self::Sandbox => "Use sandboxes",
            Self::Git => "Use git",
            Self::Github => "Use GitHub",
            Self::ProdRead => "Inspect production",
            Self::ProdWrite => "Change production",
        }
    }

    /// What the scope allows, in words for the owner.
    pub fn meaning(self) -> &'static str {
        match self {
            Self::Host => "A full shell and files in the lasting workspace on this host. Includes sandboxes.",
            Self::Sandbox => "Run code in isolated, throw-away places.",
            Self::Git => "Clone the repositories that you listed, and push to the branches that you allow.",
            Self::Github => "Pull requests in the repositories that you listed. Includes git.",
            Self::ProdRead => "Status, logs and the files that you made readable.",
            Self::ProdWrite => "Deploy, restart, roll back and run your actions. Includes inspecting.",
        }
    }

    /// The narrower scope that this one includes.
    pub fn implied(self) -> Option<Self> {
        match self {
            Self::Host => Some(Self::Sandbox),
            Self::Github => Some(Self::Git),
            Self::ProdWrite => Some(Self::ProdRead),
            _ => None,
        }
    }
}

impl std::str::FromStr for Scope {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::ALL
            .into_iter()
            .find(|scope| scope.name() == name)
            .ok_or_else(|| format!("the scopes are: {}", Scopes::all()))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Scopes(u8);

impl Scopes {
    pub fn all() -> Self {
        Scope::ALL.into_iter().collect()
    }

    /// Drops names that it does not know, such as `offline_access` and `openid`.
    pub fn parse(names: &str) -> Self {
        names.split_whitespace().filter_map(|name| name.parse().ok()).collect()
    }

    /// The titles of these scopes and of those that they include, for the owner to read.
    pub fn titles(self) -> String {
        Self::all().within(self).iter().map(Scope::title).collect::<Vec<_>>().join(" · ")
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn iter(self) -> impl Iterator<Item = Scope> {
        Scope::ALL.into_iter().filter(move |&scope| self.contains(scope))
    }

    /// Whether it is named itself, and not only included in another.
    pub fn contains(self, wanted: Scope) -> bool {
        self.0 & (1 << wanted as u8) != 0
    }

    /// Every scope that both sets allow, whether they name it or include it.
    pub fn narrowed(self, other: Self) -> Self {
        Self::all().within(self).within(other)
    }

    pub fn allows(self, wanted: Scope) -> bool {
        self.iter().any(|held| held == wanted || held.implied() == Some(wanted))
    }

    /// What decides which workspaces it may use.
    pub fn rights(self) -> Rights {
        Rights { host: self.allows(Scope::Host), git: self.allows(Scope::Git) }
    }

    /// Picks the scopes that `other` allows.
    pub fn within(self, other: Self) -> Self {
        self.iter().filter(|&scope| other.allows(scope)).collect()
    }
}

impl FromIterator<Scope> for Scopes {
    fn from_iter<I: IntoIterator<Item = Scope>>(scopes: I) -> Self {
        Self(scopes.into_iter().fold(0, |bits, scope| bits | 1 << scope as u8))
    }
}

impl fmt::Display for Scopes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.iter().map(Scope::name).collect::<Vec<_>>().join(" "))
    }
}
