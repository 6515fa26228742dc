//! Writes the routing table as `nginx.conf`. Whatever a user wrote stands in quotes, where nginx reads it as one word.

use std::fmt::{self, Display, Formatter};

use crate::routes::{Route, Routes};

pub(crate) const PORT: u16 = 80;
pub(crate) const ADMIN_PORT: u16 = 8080;

pub(crate) struct Config<'a>(pub(crate) &'a Routes<'a>);

impl Display for Config<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let table = &self.0.table;
        write!(
            f,
            "events {{}}
http {{
server_names_hash_bucket_size 512;
server_names_hash_max_size 65536;
proxy_set_header Host $host;
proxy_set_header X-Forwarded-For $remote_addr;
server {{
  listen {ADMIN_PORT};
  location = /healthz {{ return 204; }}
  location / {{ return 404; }}
"
        )?;
        // Requests for unknown hosts go to the first server on a port, which is that of the empty host.
        let server = |f: &mut Formatter<'_>, host: &str| {
            write!(f, "}}\nserver {{\n  listen {PORT};\n")?;
            match host.strip_prefix('*') {
                // nginx's own wildcard would match several labels.
                Some(rest) => writeln!(f, "  server_name \"~^[^.]+{}$\";", Escaped(&rest.replace('.', r"\."))),
                None => writeln!(f, "  server_name \"{}\";", Escaped(host)),
            }?;
            let has_root = table.contains_key(&Route { host, path: "", exact: false });
            if has_root { Ok(()) } else { writeln!(f, "  location / {{ return 404; }}") }
        };
        let mut host = "";
        server(f, host)?;
        for (route, target) in table {
            if route.host != host {
                host = route.host;
                server(f, host)?;
            }
            let (path, target) = (Escaped(route.path), target.to_string());
            // The prefix /a covers /a itself, unless an exact route has that, and /a/b, but not /ab.
            if route.exact || !(route.path.is_empty() || table.contains_key(&Route { exact: true, ..*route })) {
                writeln!(f, "  location = \"{path}\" {{ proxy_pass http://{target}; }}")?;
            }
            if !route.exact {
                writeln!(f, "  location \"{path}/\" {{ proxy_pass http://{target}; }}")?;
            }
        }
        f.write_str("}\n}\n")
    }
}

/// Text between double quotes. nginx expands no variables in the name of a server or a location.
struct Escaped<'a>(&'a str);

impl Display for Escaped<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if !self.0.contains(['\\', '"']) {
            return f.write_str(self.0);
        }
        f.write_str(&self.0.replace('\\', r"\\").replace('"', r#"\""#))
    }
}
