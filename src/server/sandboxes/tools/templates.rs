//! The built-in starters, and the owner's templates.

use crate::base::text::{list, one_line};
use crate::protocol::error::{Error, Result};
use crate::server::sandboxes::settings::{self, Settings};

#[derive(Clone, Copy)]
pub enum Template<'a> {
    BuiltIn(&'static Starter),
    Owners(&'a settings::Template),
}

impl Template<'_> {
    /// Tells the agent how to start it.
    pub fn instructions(self) -> String {
        match self {
            Self::Owners(template) => template.instructions.clone(),
            Self::BuiltIn(Starter { command, ready, port, .. }) => format!(
                "Start it with run_command: command=\"{command}\", wait_for=\"{ready}\". \
                 See it with sandbox_browse: url=http://localhost:{port}. Show it to the user with share: port={port}."
            ),
        }
    }
}

/// Finds a template. The owner's wins over a starter of the same name. An empty name gives `None`.
pub fn find<'a>(settings: &'a Settings, name: &str) -> Result<Option<Template<'a>>> {
    if name.is_empty() {
        return Ok(None);
    }
    let owners = settings.sandboxes.templates.get(name).map(Template::Owners);
    match owners.or(STARTERS.iter().find(|starter| starter.name == name).map(Template::BuiltIn)) {
        None => Err(Error::invalid(format!(
            "There is no template `{}`. The templates are: {}.",
            one_line(name, 64),
            names(settings)
        ))),
        found => Ok(found),
    }
}

pub fn names(settings: &Settings) -> String {
    list(STARTERS.iter().map(|starter| starter.name).chain(settings.sandboxes.templates.keys().map(String::as_str)))
}

pub struct Starter {
    name: &'static str,
    pub files: &'static [(&'static str, &'static str)],
    command: &'static str,
    /// What it prints once it listens.
    ready: &'static str,
    port: u16,
}

const GITIGNORE: &str = "node_modules/\ndist/\n.next/\n__pycache__/\n.venv/\n.env*.local\n";

macro_rules! files {
    ($template:literal: $($path:literal),*) => {
        &[$(($path, include_str!(concat!("templates/", $template, "/", $path))),)* (".gitignore", GITIGNORE)]
    };
}

static STARTERS: [Starter; 5] = [
    Starter {
        name: "node",
        files: files!("node": "package.json", "server.js"),
        command: "npm start",
        ready: "Listening",
        port: 3000,
    },
    Starter {
        name: "python",
        files: files!("python": "app.py"),
        command: "python3 app.py",
        ready: "Listening",
        port: 8000,
    },
    Starter {
        name: "react",
        files: files!("react": "package.json", "vite.config.js", "index.html", "src/main.jsx", "src/App.jsx"),
        command: "npm run dev",
        ready: "ready in",
        port: 5173,
    },
    Starter {
        name: "next",
        files: files!("next": "package.json", "app/layout.js", "app/page.js"),
        command: "npm run dev",
        ready: "Ready in",
        port: 3000,
    },
    Starter {
        name: "vue",
        files: files!("vue": "package.json", "vite.config.js", "index.html", "src/main.js", "src/App.vue"),
        command: "npm run dev",
        ready: "ready in",
        port: 5173,
    },
];
