//! `kvdock tls`: a starter certificate authority.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};

use crate::output::{Output, Value};
use crate::secret_file;

const MAX_FILE_LEN: u64 = 1 << 20;
const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const CA_DAYS: u32 = 3650;
const FILES: [&str; 4] = ["node.key", "node.pem", "client.key", "client.pem"];

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Make a CA, a certificate for the nodes and one for the hosts. A CA that is there is kept
    Init {
        /// Where ca, node and client go, each as .pem and .key
        directory: PathBuf,
        /// A name or address that hosts reach the nodes by, such as 10.0.0.7 or *.kv.example
        #[arg(long = "host", value_name = "NAME", required = true, value_delimiter = ',')]
        hosts: Vec<String>,
        /// How long the two certificates last
        #[arg(long, value_name = "N", default_value_t = 365, value_parser = clap::value_parser!(u32).range(1..=CA_DAYS.into()))]
        days: u32,
    },
}

pub fn run(Command::Init { directory, hosts, days }: &Command) -> anyhow::Result<Output> {
    let hosts = hosts.iter().map(|host| host_name(host)).collect::<Result<Vec<_>, _>>()?;
    for path in FILES.map(|name| directory.join(name)) {
        ensure!(
            !path.exists(),
            "{path:?} exists; to renew, copy ca.pem and ca.key to a new directory, and name that"
        );
    }
    fs::create_dir_all(directory).with_context(|| format!("cannot make {directory:?}"))?;
    let issuer = authority(directory)?;
    // The nodes of a routes file are each other's clients.
    for (name, hosts, usages) in [
        ("node", hosts.clone(), vec![ServerAuth, ClientAuth]),
        ("client", Vec::new(), vec![ClientAuth]),
    ] {
        let (mut params, key) = (params(name, hosts, *days)?, KeyPair::generate()?);
        (params.key_usages, params.extended_key_usages) =
            (vec![KeyUsagePurpose::DigitalSignature], usages);
        (params.is_ca, params.use_authority_key_identifier_extension) = (IsCa::ExplicitNoCa, true);
        save(directory, name, &key, &params.signed_by(&key, &issuer)?.pem())?;
    }
    let sentence = format!(
        "{directory:?} has ca.pem for all, node.pem and node.key for the nodes, and client.pem and client.key for the hosts; keep ca.key to yourself"
    );
    let fields = [
        ("directory", Value::Text(directory.to_string_lossy().into())),
        ("hosts", Value::List(hosts)),
    ];
    Ok(Output::table(fields).with_sentence(sentence))
}

/// Its name follows from its key, so that the key is all that it takes to sign again.
fn authority(directory: &Path) -> anyhow::Result<Issuer<'static, KeyPair>> {
    let (key_path, certificate_path) = (directory.join("ca.key"), directory.join("ca.pem"));
    let is_new = !key_path.exists() && !certificate_path.exists();
    let read = |path: &Path| {
        kvdock_text::read(path, MAX_FILE_LEN).with_context(|| format!("cannot read {path:?}"))
    };
    let key = match is_new {
        true => KeyPair::generate()?,
        false => KeyPair::from_pem(&read(&key_path)?)
            .with_context(|| format!("{key_path:?} is not a key"))?,
    };
    let name = format!(
        "CA {}",
        hex::encode(key.public_key_raw().iter().rev().take(6).copied().collect::<Vec<_>>())
    );
    let mut params = params(&name, Vec::new(), CA_DAYS)?;
    (params.is_ca, params.key_usages) =
        (IsCa::Ca(BasicConstraints::Constrained(0)), vec![KeyUsagePurpose::KeyCertSign]);
    if is_new {
        save(directory, "ca", &key, &params.self_signed(&key)?.pem())?;
    } else {
        let certificate = pem::parse(read(&certificate_path)?)
            .with_context(|| format!("{certificate_path:?} is not PEM"))?;
        let is_own =
            certificate.contents().windows(name.len()).any(|bytes| bytes == name.as_bytes());
        ensure!(
            is_own,
            "`kvdock tls init` did not make {certificate_path:?} with {key_path:?}; use that CA's own tools"
        );
    }
    Ok(Issuer::new(params, key))
}

fn params(name: &str, hosts: Vec<String>, days: u32) -> anyhow::Result<CertificateParams> {
    let (mut params, now) = (CertificateParams::new(hosts)?, SystemTime::now());
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, format!("kvdock {name}"));
    // Another machine's clock may be behind.
    (params.not_before, params.not_after) = ((now - DAY).into(), (now + DAY * days).into());
    Ok(params)
}

fn save(directory: &Path, name: &str, key: &KeyPair, certificate: &str) -> anyhow::Result<()> {
    secret_file::create(&directory.join(format!("{name}.key")), &key.serialize_pem())?;
    let path = directory.join(format!("{name}.pem"));
    fs::write(&path, certificate).with_context(|| format!("cannot write {path:?}"))
}

fn host_name(given: &str) -> anyhow::Result<String> {
    let host =
        given.trim().trim_start_matches('[').trim_end_matches([']', '.']).to_ascii_lowercase();
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let is_name = host.strip_prefix("*.").unwrap_or(&host).split('.').all(is_label);
    ensure!(
        is_name || host.parse::<std::net::IpAddr>().is_ok(),
        "--host {given:?} is not a host's name or address; leave any port out"
    );
    Ok(host)
}
