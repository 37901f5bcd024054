//! An etcd that asks for client certificates, and TLS in a fleet that began without it.

use std::process::Command;

use kvdock::{Client, Link, Tls};
use rcgen::ExtendedKeyUsagePurpose::{self, ClientAuth, ServerAuth};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, IsCa, KeyPair,
};

use crate::support::etcd::Etcd;
use crate::support::fleet::{epoch, flags, members};
use crate::support::node::{Node, Ran, free_address, kvdock};
use crate::support::{assert_stores, cache_of, hits, scattered, wait_until};

/// Makes `ca` and `other-ca`, and certificates for `address`. That of `client` ends in 2100.
fn make_certificates(dir: &std::path::Path, address: &str) {
    let named = |name: Option<&str>| {
        let mut params =
            CertificateParams::new([address.split(':').next().unwrap().into()]).unwrap();
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::OrganizationName, "tests");
        name.into_iter().for_each(|name| params.distinguished_name.push(DnType::CommonName, name));
        params
    };
    let [ca, other] = ["ca", "other-ca"].map(|name| {
        let mut params = named(Some(name));
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        std::fs::write(dir.join(format!("{name}.pem")), issuer.pem()).unwrap();
        issuer
    });
    let issue = |file: &str,
                 name,
                 issuer: &CertifiedIssuer<'_, KeyPair>,
                 usages: &[ExtendedKeyUsagePurpose]| {
        let (mut params, key) = (named(name), KeyPair::generate().unwrap());
        (params.extended_key_usages, params.not_after) =
            (usages.into(), rcgen::date_time_ymd(2100, 1, 1));
        let certificate = params.signed_by(&key, issuer).unwrap();
        std::fs::write(dir.join(format!("{file}.pem")), certificate.pem()).unwrap();
        std::fs::write(dir.join(format!("{file}.key")), key.serialize_pem()).unwrap();
    };
    issue("server-only", Some("etcd"), &ca, &[ServerAuth]);
    issue("both", Some("etcd"), &ca, &[ServerAuth, ClientAuth]);
    issue("foreign", Some("etcd"), &other, &[ServerAuth, ClientAuth]);
    issue("client", None, &ca, &[ClientAuth]);
}

#[test]
#[ignore = "needs etcd"]
fn each_fault_in_etcds_certificates_is_named_at_once() {
    let (dir, mut node) = (tempfile::tempdir().unwrap(), Node::start(""));
    let certs = dir.path().display();
    node.stop();
    let serve = |own: &str| {
        let address = free_address();
        make_certificates(dir.path(), &address);
        let own = format!("--cert-file {certs}/{own}.pem --key-file {certs}/{own}.key");
        Etcd::start_at(
            &address,
            &format!("{own} --client-cert-auth --trusted-ca-file {certs}/ca.pem"),
        )
    };
    let reach = |etcd: &Etcd, ca: &str, own: &str| {
        let own = Some(own).filter(|own| !own.is_empty());
        let own =
            own.map(|own| format!("--etcd-cert {certs}/{own}.pem --etcd-key {certs}/{own}.key"));
        format!("--etcd {} --etcd-ca {certs}/{ca}.pem {}", etcd.address, own.unwrap_or_default())
    };
    let says = |flags: String, cause: &str| drop(node.spawn_again(&flags).logged(cause));

    let etcd = serve("server-only");
    says(reach(&etcd, "ca", "client"), "lacks the extended key usage clientAuth");
    let etcd = serve("foreign");
    says(reach(&etcd, "other-ca", "client"), "add its CA to etcd's --trusted-ca-file");
    let etcd = serve("both");
    says(reach(&etcd, "other-ca", "client"), "--etcd-ca is not the CA");
    says(reach(&etcd, "ca", ""), "etcd wants a client certificate");
    says(reach(&etcd, "ca", "foreign"), "etcd refuses --etcd-cert");

    for (path, request) in [
        ("user/add", r#"{"name": "root", "password": "word"}"#),
        ("role/add", r#"{"name": "root"}"#),
        ("user/grant", r#"{"user": "root", "role": "root"}"#),
        ("enable", "{}"),
    ] {
        let mut curl = Command::new("curl");
        curl.args(
            "--fail --noproxy * --cacert ca.pem --cert client.pem --key client.key".split(' '),
        );
        curl.args(["--data", request, &format!("https://{}/v3/auth/{path}", etcd.address)]);
        Ran::of(curl.current_dir(dir.path())).json(0);
    }
    std::fs::write(dir.path().join("user"), "root:word").unwrap();
    let as_user =
        |own| format!("{} --etcd-user-file {certs}/user --admin 0", reach(&etcd, "ca", own));
    says(as_user("both"), "refuses a client certificate that has a common name");
    let node = Node::start(&as_user("client"));
    assert_eq!(epoch(&node), 1);
    let end = node.metric(r#"certificate_expiry_timestamp_seconds{file="etcd_cert"}"#);
    assert_eq!(end, Some(4_102_444_800));
}

/// The steps of `docs/tls-rollout.md`.
#[test]
#[ignore = "needs etcd"]
fn tls_is_turned_on_node_by_node_and_no_block_is_lost() {
    const FLASH: &str = "--flash=flash --flash-size 64MiB";
    let (etcd, dir) = (Etcd::start(), tempfile::tempdir().unwrap());
    let (mut nodes, certs) = (members(&etcd, 2, FLASH), dir.path().display());
    let hosts = [0, 1].map(|at| nodes[at].address.split(':').next().unwrap()).join(",");
    Ran::of(&mut kvdock(&format!("--json tls init {certs} --host {hosts}"))).json(0);
    let host = |node: &Node, tls| {
        let mut options = node.options();
        (options.link, options.tls) = (Some(Link::Tcp), tls);
        cache_of(&Client::new(options).unwrap())
    };
    let plain = host(&nodes[0], None);
    let blocks = scattered(&plain, 0, 60);
    assert_stores(&plain, &blocks);
    let own = format!(
        "--tls-cert {certs}/node.pem --tls-key {certs}/node.key --tls-client-ca {certs}/ca.pem"
    );
    let roll = |nodes: &mut [Node], more: &str, cache: &kvdock::Namespace| {
        for (node, name) in nodes.iter_mut().zip(["a", "b"]) {
            node.stop();
            assert!(hits(cache, &blocks) < 60);
            node.restart(&format!("{} {FLASH} {own} {more}", flags(&etcd, name)));
            wait_until("the running host hits again", || hits(cache, &blocks) == 60);
        }
    };

    roll(&mut nodes, "--trusted-fabric", &plain);
    let file = |name| dir.path().join(name);
    let tls = Tls::new(file("ca.pem"), Some((file("client.pem"), file("client.key"))));
    let secure = host(&nodes[0], Some(tls.unwrap()));
    assert_eq!(hits(&secure, &blocks), 60);
    roll(&mut nodes, "", &secure);
    assert_eq!(hits(&plain, &blocks), 0);
}
