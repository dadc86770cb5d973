"""`enginesmith sign`."""

from typing import Annotated

import typer

from enginesmith.cli.output import JsonOption, StoreOption, print_json, stdout
from enginesmith.errors import InputError

app = typer.Typer()


@app.command()
def sign(
    release: Annotated[str, typer.Argument(help="NAME@RELEASE, or all that NAME@CHANNEL holds.")],
    key: Annotated[
        str | None, typer.Option(help="An EC private key in PEM. Default: ENGINESMITH_SIGNING_KEY.")
    ] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Sign a release that is already published. Its other signatures stay."""
    from enginesmith.registry import Registry
    from enginesmith.registry.references import ReleaseReference, short
    from enginesmith.registry.signing.signer import KEY_SETTING, Signer, configured_key
    from enginesmith.store import open_store

    if (signing_key := configured_key(key)) is None:
        raise InputError(f"Name the private key with --key or {KEY_SETTING}.")
    reference, registry = ReleaseReference.parse(release), Registry(open_store(store))
    catalog = registry.existing_catalog(reference.name)
    chosen = catalog.candidates(reference)
    for each in chosen:
        registry.check_not_revoked(catalog, each)
        catalog.check_promotable(each)
    signer, fingerprint = Signer(registry, signing_key), signing_key.public.fingerprint
    signed = {each.id: signer.sign(registry.manifest(catalog.name, each.id)) for each in chosen}
    if as_json:
        rows = [{"release": release_id, "changed": now} for release_id, now in signed.items()]
        print_json({"name": catalog.name, "key": fingerprint, "releases": rows})
        return
    for release_id, now in signed.items():
        stdout.print(
            f"{catalog.name}@{short(release_id)} is {'now' if now else 'already'} signed by the "
            f"key {short(fingerprint)}."
        )
