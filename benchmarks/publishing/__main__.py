from publishing.files import publish

publish()
