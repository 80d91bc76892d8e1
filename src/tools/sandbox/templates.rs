//! The built-in starters.

pub struct Starter {
    pub name: &'static str,
    pub files: &'static [(&'static str, &'static str)],
    pub command: &'static str,
    /// What it prints once it listens.
    pub ready: &'static str,
    pub port: u16,
}

macro_rules! files {
    ($template:literal: $($path:literal),*) => {
        &[$(($path, include_str!(concat!("templates/", $template, "/", $path)))),*]
    };
}

pub const STARTERS: [Starter; 5] = [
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
