//! A registry on loopback for npm and pip themselves, with packages that the public ones should not have.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::site::{Site, response};
use super::*;

pub struct Registry {
    pub site: Site,
    files: Arc<Mutex<Files>>,
}

/// Each path's media type and content.
type Files = BTreeMap<String, (&'static str, Vec<u8>)>;

impl Registry {
    pub fn start() -> Self {
        let files = Arc::new(Mutex::new(Files::new()));
        let served = files.clone();
        let site = Site::start(&[], move |request| match served.lock().unwrap().get(request.path()) {
            Some((kind, content)) => {
                let length = content.len();
                let head = format!(
                    "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-type: {kind}\r\ncontent-length: {length}\r\n\r\n"
                );
                [head.as_bytes(), content].concat()
            }
            None => response(404, "", "{}"),
        });
        Self { site, files }
    }

    pub fn setup(&self, config: &str) -> Setup {
        let url = format!("http://127.0.0.1:{}", self.site.port);
        Setup::new(&format!("sandboxes.npm_registry = \"{url}\"\nsandboxes.pip_index = \"{url}/simple\"\n{config}"))
    }

    /// Its module exports its name and version. `more` is added to its package.json.
    pub fn add_npm(&self, name: &str, version: &str, more: Value) {
        let mut manifest = json!({ "name": name, "version": version });
        manifest.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        let module = format!(
            "#!/usr/bin/env node\nmodule.exports = '{name} {version}'; if (require.main === module) console.log(module.exports)"
        );
        let path = format!("/{name}/-/{name}-{version}.tgz");
        let archive = tar_gz(&[("package/package.json", &manifest.to_string()), ("package/index.js", &module)]);
        manifest["dist"] = json!({ "tarball": format!("http://127.0.0.1:{}{path}", self.site.port) });
        let mut files = self.files.lock().unwrap();
        files.insert(path, ("application/octet-stream", archive));
        let known = files.get(&format!("/{name}")).map(|(_, known)| serde_json::from_slice(known).unwrap());
        let mut document: Value = known.unwrap_or(json!({ "name": name }));
        document["dist-tags"]["latest"] = version.into();
        document["versions"][version] = manifest;
        files.insert(format!("/{name}"), ("application/json", document.to_string().into()));
    }

    /// A wheel with nothing but this requirement.
    pub fn add_wheel(&self, name: &str, requirement: &str) {
        let script = "import sys, io, zipfile\nname, requirement = sys.argv[1:]\nout = io.BytesIO()\n\
                      with zipfile.ZipFile(out, 'w') as wheel:\n \
                      wheel.writestr(f'{name}-1.dist-info/METADATA', f'Metadata-Version: 2.1\\nName: {name}\\nVersion: 1\\nRequires-Dist: {requirement}\\n')\n \
                      wheel.writestr(f'{name}-1.dist-info/WHEEL', 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n')\n \
                      wheel.writestr(f'{name}-1.dist-info/RECORD', '')\n\
                      sys.stdout.buffer.write(out.getvalue())";
        let wheel = Command::new("python3").args(["-c", script, name, requirement]).output().unwrap().stdout;
        self.add_to_index(name, &format!("{name}-1-py3-none-any.whl"), wheel);
    }

    /// A source distribution with a build backend of its own, which runs `code` before it makes an empty module.
    pub fn add_source(&self, name: &str, code: &str) {
        let project = "[build-system]\nrequires = []\nbuild-backend = \"backend\"\nbackend-path = [\".\"]\n";
        let backend = format!(
            "import zipfile\n{code}\n\
             def build_wheel(directory, config_settings=None, metadata_directory=None):\n \
             file = '{name}-1-py3-none-any.whl'\n \
             with zipfile.ZipFile(f'{{directory}}/{{file}}', 'w') as wheel:\n  \
             wheel.writestr('{name}.py', '')\n  \
             wheel.writestr('{name}-1.dist-info/METADATA', 'Metadata-Version: 2.1\\nName: {name}\\nVersion: 1\\n')\n  \
             wheel.writestr('{name}-1.dist-info/WHEEL', 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n')\n  \
             wheel.writestr('{name}-1.dist-info/RECORD', '')\n \
             return file\n"
        );
        let archive =
            tar_gz(&[(&format!("{name}-1/pyproject.toml"), project), (&format!("{name}-1/backend.py"), &backend)]);
        self.add_to_index(name, &format!("{name}-1.tar.gz"), archive);
    }

    fn add_to_index(&self, name: &str, file: &str, content: Vec<u8>) {
        let page = format!("<!DOCTYPE html><a href=\"../../files/{file}\">{file}</a>");
        let mut files = self.files.lock().unwrap();
        files.insert(format!("/simple/{name}/"), ("text/html", page.into()));
        files.insert(format!("/files/{file}"), ("application/octet-stream", content));
    }
}

fn tar_gz(files: &[(&str, &str)]) -> Vec<u8> {
    let mut archive = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast()));
    for (path, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o755);
        header.set_mtime(1_700_000_000);
        archive.append_data(&mut header, path, content.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap().finish().unwrap()
}
