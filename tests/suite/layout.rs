//! The compiler keeps the parts from importing each other. This keeps the modules of one part from forming a circle, and
//! the server's core from knowing its features.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use syn::visit::Visit;

use crate::support::*;

type Module = Vec<String>;
/// A file's module, and one that it names.
type Import = (Module, Module);

/// The server's modules that know no feature. Any module that is in neither of these lists is a feature.
const CORE: [&str; 13] = [
    "audit", "call", "checkup", "config", "http", "limits", "names", "notify", "oauth", "parts", "redact", "services",
    "store",
];
const NO_FEATURES: [&str; 4] = ["app", "console", "feature", "mcp"];

/// Collects the paths that a file names, outside its tests.
#[derive(Default)]
struct Paths(Vec<Module>);

impl Paths {
    fn add_tree(&mut self, prefix: &[String], tree: &syn::UseTree) {
        let with = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
        match tree {
            syn::UseTree::Path(path) => self.add_tree(&with(&path.ident), &path.tree),
            syn::UseTree::Name(name) => self.0.push(with(&name.ident)),
            syn::UseTree::Rename(rename) => self.0.push(with(&rename.ident)),
            syn::UseTree::Glob(_) => self.0.push(prefix.to_vec()),
            syn::UseTree::Group(group) => group.items.iter().for_each(|tree| self.add_tree(prefix, tree)),
        }
    }
}

impl Visit<'_> for Paths {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_tree(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.0.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        syn::visit::visit_path(self, path);
    }

    fn visit_item_mod(&mut self, _tests: &syn::ItemMod) {}

    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}

fn read_modules(directory: &Path, parent: &[String], modules: &mut BTreeMap<Module, Paths>) {
    for entry in std::fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let module = if name == "mod" { parent.to_vec() } else { [parent, std::slice::from_ref(&name)].concat() };
        if path.is_dir() {
            read_modules(&path, &module, modules);
        } else if path.extension().is_some_and(|extension| extension == "rs") && name != "tests" {
            modules.entry(module).or_default().visit_file(&syn::parse_file(&read(path)).unwrap());
        }
    }
}

/// The path from the crate's root. One that leads into another crate comes out below `module`, and matches no file.
fn absolute(module: &[String], path: &[String]) -> Module {
    match path.first().map(String::as_str) {
        Some("crate") => path[1..].to_vec(),
        Some("super") => absolute(&module[..module.len() - 1], &path[1..]),
        _ => [module, path].concat(),
    }
}

fn imports() -> BTreeSet<Import> {
    let mut modules = BTreeMap::new();
    read_modules(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[], &mut modules);

    let mut imports = BTreeSet::new();
    for (module, paths) in &modules {
        for path in paths.0.iter().map(|path| absolute(module, path)) {
            let target = modules.keys().filter(|file| path.starts_with(file)).max_by_key(|file| file.len());
            let Some(target) = target.filter(|target| *target != module) else { continue };
            imports.insert((module.clone(), target.clone()));
        }
    }
    imports
}

fn describe<'a>(imports: impl Iterator<Item = &'a Import>) -> String {
    imports.map(|(from, to)| format!("{} imports {}\n", from.join("::"), to.join("::"))).collect()
}

/// Whether one of the server's top-level modules may import another.
fn may_import(from: &str, to: &str) -> bool {
    let is_feature = |name| !CORE.contains(&name) && !NO_FEATURES.contains(&name);
    match from {
        _ if from == to || CORE.contains(&to) => true,
        "app" => true,
        "console" => is_feature(to),
        "feature" => to == "workspaces",
        _ => is_feature(from) && from != "workspaces" && ["feature", "workspaces"].contains(&to),
    }
}

#[test]
fn a_feature_imports_only_the_core_and_workspaces() {
    let top_level = |module: &Module| module.get(1).filter(|_| module[0] == "server").cloned();
    let imports = imports();
    let edge = |(from, to): &Import| top_level(from).zip(top_level(to));
    assert!(imports.iter().any(|import| edge(import) == Some(("git".into(), "workspaces".into()))));
    let is_forbidden = |import: &&Import| edge(import).is_some_and(|(from, to)| !may_import(&from, &to));
    let forbidden = describe(imports.iter().filter(is_forbidden));
    assert!(forbidden.is_empty(), "docs/architecture.md says which module may import which:\n{forbidden}");
}

#[test]
fn no_files_or_folders_import_each_other_in_a_circle() {
    // An import between two folders counts for the folders as wholes.
    let as_wholes = |(from, to): &Import| {
        let shared = from.iter().zip(to).take_while(|(ours, theirs)| ours == theirs).count();
        let name = |module: &[String]| module[..module.len().min(shared + 1)].join("::");
        (name(from), name(to))
    };
    let between_files = imports();
    let mut imports: BTreeSet<(String, String)> = between_files.iter().map(as_wholes).collect();
    assert!(imports.contains(&("server".into(), "protocol".into())), "{imports:?}");

    // What is left when imports of leaves and by roots are taken away, again and again, lies on a circle.
    loop {
        let before = imports.clone();
        imports.retain(|(from, to)| {
            before.iter().any(|(other, _)| other == to) && before.iter().any(|(_, other)| other == from)
        });
        if imports == before {
            break;
        }
    }
    let circle = describe(between_files.iter().filter(|import| imports.contains(&as_wholes(import))));
    assert!(circle.is_empty(), "these imports form a circle:\n{circle}");
}
